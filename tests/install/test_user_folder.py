"""A user in a folder of their own. The examples of both guides are run as they stand."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from torchvision.models import ResNet18_Weights, resnet18

import runner
from runner.cli.main import main
from tests.support import ROOT, command, small, stored_results
from tests.support.pictures import make_folder

NET = """from torch import nn

def net(in_features, num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(in_features, num_classes))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "mine").mkdir()
    monkeypatch.chdir(tmp_path / "mine")
    monkeypatch.setenv("RUNNER_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)])))
    return tmp_path / "mine"


def write(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)


def lay_out(page, folder):
    """Writes the page's files, and returns its commands."""
    text = (ROOT / "docs" / page).read_text()
    for name, content in re.findall(r"`(\S+)`:\n\n```\w+\n(.*?)```", text, re.DOTALL):
        write(folder / name, content)
    return [line.split() for line in re.findall(r"^python -m runner (.*)", text, re.MULTILINE)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model._target_=modles.net", "there is no modles.py in"),
        ("model._target_=models.py", "Write file.name"),
        ("model._target_=__main__.Net", "%%writefile"),
        ("model._target_=random.net", "Rename random"),
        ("loss._target_=nowhere.loss", "no such package"),
        ("+hooks.mine._target_=nowhere.Hook", "no such package"),
        ("dataset=folder", "Add dataset.path="),
        ("dataset=folder dataset.path=null", "Add dataset.path="),
        ("dataset=csv dataset.path=modls.py", "Did you mean 'models.py'?"),
        ("dataset=npz dataset.path=. +dataset.key=x", "unexpected keyword argument 'key'"),
        ("model=gpt dataset=text dataset.path=book.txt", "Correct dataset.path"),
        ("model=gpt dataset=text dataset.path=.", "is not a file"),
        ("model.pretrained=weights.pt", "Correct model.pretrained"),
        ("loss.label_smoothing=2", "less than or equal to 1"),
    ],
)
def test_what_cannot_be_found_is_refused_before_the_first_trial(folder, capsys, arguments, message):
    for name in ("models.py", "random.py"):
        write(folder / name, "raise SystemExit('The parent must not import this.')")
    assert main(arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (folder / "outputs").exists()


@pytest.mark.slow
def test_the_users_files_win_and_their_errors_are_theirs(folder):
    write(folder / "rich.py", NET)  # an installed package, which no trial has imported
    write(folder / "nets/small.py", "from rich import net")
    write(folder / "numpy.py", NET)
    write(folder / "syntax.py", "def net(:\n")
    write(folder / "needy.py", "import not_installed\n")
    write(
        folder / "deep.py",
        "import torch\ndef net():\n    return layer()\ndef layer():\n    torch.nn.Linear(-1, 2)",
    )
    targets = "rich.net,nets.small.net,syntax.net,needy.net,deep.net"
    write(folder / "conf/model/mine.yaml", "_target_: rich.net")
    with pytest.raises(runner.RequestError, match="Rename numpy"):
        runner.run(*small("model=mine", "model._target_=rich.net,numpy.net"))
    won, nested, syntax, needy, deep = runner.run(*small("model=mine", f"model._target_={targets}"))
    assert (won.status, nested.status) == ("ok", "ok")
    assert re.match(r"SyntaxError: .*\(syntax.py, line 1\).\n", syntax.reason)
    assert needy.reason.startswith(
        "ModuleNotFoundError: No module named 'not_installed' (needy.py, line 1).\n"
    )
    assert re.findall(r'File ".*/(.*)", line (\d+)', deep.reason) == [("deep.py", "3"), ("deep.py", "5")]
    assert all(failed.reason.count('File "') == 1 for failed in (syntax, needy))


@pytest.mark.long
def test_the_guide_to_models(folder, monkeypatch):
    # Stands in for the download.
    monkeypatch.setenv("TORCH_HOME", str(folder.parent))
    cached = folder.parent / "hub/checkpoints" / ResNet18_Weights.DEFAULT.url.rpartition("/")[2]
    cached.parent.mkdir(parents=True)
    torch.save(resnet18().state_dict(), cached)
    commands = lay_out("own-model.md", folder)
    results = [result for words in commands for result in runner.run(*small(*words), quiet=True)]
    assert [(result.status, result.reason) for result in results] == [("ok", None)] * 7
    assert len({result.metrics.val_loss for result in results}) == 7

    script = subprocess.run([sys.executable, "sweep.py"], capture_output=True, text=True, check=True)
    assert re.fullmatch(r"32 ok 0\.\d+\n64 ok 0\.\d+\n", script.stdout)


@pytest.mark.slow
def test_the_guide_to_data(folder):
    make_folder(folder / "pets", ending="jpg")
    np.savez(folder / "data.npz", x=np.eye(2).repeat(10, 0), y=np.arange(2).repeat(10))
    first, *others = lay_out("own-data.md", folder)
    done = command(folder, *first, "model=mlp")
    assert done.returncode == 0, done.stdout + done.stderr
    assert stored_results(folder)[0]["applied"]["input_shape"] == [3, 64, 64]
    results = [result for words in others for result in runner.run("model=mlp", *words, quiet=True)]
    assert [result.metrics.train_samples for result in results] == [2, 16, 600]
    assert results[-1].metrics.val_accuracy == 1


@pytest.mark.slow
def test_a_script_that_holds_its_own_target_does_not_run_itself_again(folder):
    call = f"runner.run(*{small('model._target_=train.net')}, quiet=True)"
    write(folder / "scripts/train.py", f"{NET}\nimport runner\nprint({call}[0].reason)")
    done = subprocess.run([sys.executable, "scripts/train.py"], capture_output=True, text=True, check=True)
    assert "if __name__" in done.stdout
    assert len(stored_results(folder)) == 1


@pytest.mark.long
def test_a_notebook(folder, monkeypatch):
    pytest.importorskip("ipykernel")
    from jupyter_client.manager import run_kernel

    monkeypatch.setenv("IPYTHONDIR", str(folder.parent))
    cells = [
        f"%%writefile mine.py\n{NET}",
        f"import runner, sys\nsettings = {small('model=lenet')}",
        "print('status', runner.run(*settings, 'model._target_=mine.net')[0].status, 'torch' in sys.modules)",
        "%%writefile mine.py\ndef net():\n    raise KeyError('edited')",
        "print(runner.run(*settings, 'model._target_=mine.net', quiet=True)[0].reason)",
        "runner.run(*settings, 'model._target_=__main__.net')",
    ]
    shown = []
    with run_kernel(kernel_name="python3") as kernel:
        replies = [
            kernel.execute_interactive(cell, output_hook=shown.append, timeout=300)["content"]
            for cell in cells
        ]
    assert [reply.get("ename") for reply in replies] == [None] * 5 + ["RequestError"]
    assert "%%writefile" in replies[-1]["evalue"]
    text = "".join(str(message["content"]) for message in shown)
    assert all(words in text for words in ("samples/s", "status ok False", "mine.py, line 2"))
