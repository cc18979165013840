"""The README's commands, pasted into zsh on a Mac (on Linux, the simulated one), with the wheel installed."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
from PIL import Image
from sklearn.datasets import load_diabetes, load_digits

from tests import mps_sim
from tests.docs.test_tutorial import follow_tutorial
from tests.support import ROOT, own_temp, require, stored_results
from tests.support.environments import install, new_environment
from tests.support.hf_models import chats, write_jsonl

README = (ROOT / "README.md").read_text(encoding="utf-8")
# These take seconds after the first sweep. The others train for minutes, and are left to `make test-long`.
QUICK = ("compare", "best", "resume", "sync", "list", "--help")


def lines_of(language):
    blocks = re.findall(rf"^```{language}\n(.*?)^```", README, re.DOTALL | re.MULTILINE)
    return [line.removeprefix("$ ") for block in blocks for line in block.splitlines()]


def commands_in_the_tables():
    tables = re.findall(r"^\| \d\. .*\n\|[-|]+\n((?:\|.*\n)+)", README, re.MULTILINE)
    cells = [row.split("|")[1] for table in tables for row in table.splitlines()]
    return [words for cell in cells for words in re.findall("`(.*?)`", cell)]


BLOCKS = lines_of("(?:sh|console)")
MAKE = [line for line in BLOCKS if line.startswith("make ")]
ACTIVATE, FIRST_SWEEP = (line for line in BLOCKS if line not in MAKE)
TABLE = commands_in_the_tables()


def paste(folder, line, **variables):
    """Only an interactive zsh treats a line as it treats a pasted one."""
    require(shutil.which("zsh"), "zsh")
    env = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "MAKEFLAGS")}
    if sys.platform == "linux":
        require(shutil.which("g++"), "g++")
        env |= mps_sim.environment(path="")
    shell = subprocess.Popen(
        ["zsh", "--no-rcs", "--interactive", "--no-monitor", "--no-zle"],
        cwd=folder,
        env=env | {"TMPDIR": str(own_temp()), "BROWSER": "true"} | variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    shell.stdin.write(f"PS1=; ulimit -Sn 256\n{line}\nexit $?\n")
    shell.stdin.flush()
    return shell


def run(folder, line, **variables):
    with paste(folder, line, **variables) as shell:
        try:
            output = shell.communicate()[0]
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(shell.pid, signal.SIGTERM)
    assert shell.returncode == 0, output
    assert "Traceback" not in output
    return output


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A folder with nothing but an environment that holds the wheel, which was built from the sdist."""
    dist, folder = tmp_path_factory.mktemp("dist"), tmp_path_factory.mktemp("user")
    subprocess.run([sys.executable, "-m", "build", "-o", dist, ROOT], check=True)
    install(new_environment(folder / ".venv"), *dist.glob("*.whl"))
    return folder


@pytest.fixture
def empty(installed, tmp_path):
    (tmp_path / ".venv").symlink_to(installed / ".venv")
    return tmp_path


@pytest.fixture(scope="module")
def after_the_first_sweep(installed):
    return installed, run(installed, f"{ACTIVATE}\n{FIRST_SWEEP}", MPS_SIM_MACOS="27")


def check_the_first_sweep(folder):
    results = stored_results(folder)
    assert [result["config"]["batch"] for result in results] == [32, 64, 128]
    for result in results:
        assert (result["status"], result["environment"]["device"]) == ("ok", "mps")
        assert result["metrics"]["val_accuracy"] > 0.9
        assert result["metrics"]["samples_per_second"] > 0
        assert not any("Too short" in warning for warning in result["warnings"])


@pytest.mark.parametrize("line", MAKE)
def test_make_understands_the_line(line):
    planned = run(ROOT, line, MAKEFLAGS="--dry-run")
    assert {"run": FIRST_SWEEP.replace("=mps", "=auto"), "test": "-m pytest"}[line.split()[1]] in planned


@pytest.mark.long
def test_the_first_sweep_and_the_commands_that_read_it(after_the_first_sweep):
    folder, printed = after_the_first_sweep
    check_the_first_sweep(folder)
    assert "samples/s" in printed
    assert run(folder, f"{ACTIVATE}\npython -c 'import runner; print(runner)'").count(str(folder)) == 1
    outputs = {words: run(folder, f"{ACTIVATE}\npython -m runner {words}") for words in QUICK}
    assert all(f"`{words}`" in README for words in QUICK)
    assert "samples/s" in outputs["compare"]
    assert "raschka_lenet" in outputs["list"]
    assert "memory_limit" in outputs["--help"]


@pytest.mark.long
def test_the_console_script_finds_the_users_modules_and_prints_commands_to_paste(empty):
    (empty / "mine.py").write_text(
        "class Announce:\n"
        "    def __getattr__(self, event):\n"
        "        return lambda *args, **kwargs: print('callback', event)\n"
        "def net(in_features, num_classes):\n"
        "    from torch import nn\n"
        "    return nn.Sequential(nn.Flatten(), nn.Linear(in_features, num_classes))\n"
    )
    # The model is built in a child, and Hydra's callback in the command's own process.
    own = "model=lenet model._target_=mine.net +hydra.callbacks.mine._target_=mine.Announce"
    printed = run(
        empty, f"{ACTIVATE}\nrunner {own} device=cpu experiment=debug name=first && runner best first"
    )
    assert "callback on_multirun_end" in printed
    rerun, line = re.findall(r"^runner .*", printed, re.MULTILINE)
    assert rerun == "runner rerun outputs/first/0"
    assert "_target_: mine.net" in run(empty, f"{ACTIVATE}\n{line} --cfg job")
    # Where the environment is not active, neither `runner` nor `python` would find it.
    assert "\n.venv/bin/runner model=lenet" in run(empty, ".venv/bin/runner best first")


@pytest.mark.long
def test_ui_serves_until_it_is_interrupted(after_the_first_sweep):
    assert "ui" in TABLE
    with paste(after_the_first_sweep[0], f"{ACTIVATE}\npython -m runner ui") as shell:
        link = next((line for line in shell.stdout if line.startswith("http")), "")
        for process in psutil.Process(shell.pid).children():
            process.send_signal(signal.SIGINT)
        output = shell.communicate()[0]
    assert link.startswith("http://127.0.0.1:")
    assert shell.returncode == 0, output


def write_own_data(folder):
    """The files that the README's commands name."""
    digits = load_digits()
    for number, (pixels, label) in enumerate(zip(digits.images[:300], digits.target, strict=False)):
        image = Image.fromarray((pixels * 15).astype("uint8")).resize((32, 32))
        mask = image.point(lambda value: int(value > 100))
        for name, picture in {f"photos/{label}": image, "roads/images": image, "roads/masks": mask}.items():
            (folder / name).mkdir(parents=True, exist_ok=True)
            picture.save(folder / name / f"{number}.png")
    write_jsonl(folder / "chats.jsonl", chats(12))
    houses = load_diabetes(as_frame=True).frame.rename(columns={"target": "price"})
    houses.to_csv(folder / "houses.csv", index=False)
    houses.drop(columns="price").head().to_csv(folder / "new_houses.csv", index=False)


@pytest.mark.long
@pytest.mark.parametrize("words", [w for w in TABLE if w not in (*QUICK, "ui") and "SWEEP" not in w])
def test_a_command_of_the_tables(empty, words):
    """The recipe downloads MNIST, and fine-tuning its model, unless they are in the user's cache."""
    write_own_data(empty)
    for setting, packages in {"model=hf": "peft transformers", "mlx": "'mlx[cpu]'"}.items():
        if setting in words:
            run(empty, f"{ACTIVATE}\npip install {packages}")
    output = run(empty, f"{ACTIVATE}\npython -m runner {words}")
    if not words.startswith("doctor"):
        # A trial that runs out of memory is a finding, and leaves the exit status at 0.
        assert stored_results(empty)[0]["status"] == "ok", output


@pytest.mark.long
def test_the_commands_that_take_a_sweep(empty):
    write_own_data(empty)
    (train,) = [words for words in TABLE if "dataset=table" in words]
    # The second name of `--check` is the only one that cannot be the same sweep.
    commands = [words.replace("SWEEP --check", "b --check margin=0.9") for words in TABLE if "SWEEP" in words]
    for words in [
        f"{train} repeats=3 name=a",
        f"{train} repeats=3 name=b",
        *commands,
        "clean --yes",
        "delete b --yes",
    ]:
        run(empty, f"{ACTIVATE}\npython -m runner {words.replace('SWEEP', 'a')}")
    assert len((empty / "prices.csv").read_text().splitlines()) == 6
    assert list(empty.rglob("outputs/**/*.onnx"))


@pytest.mark.long
def test_the_tutorial(empty):
    follow_tutorial(empty, lambda line: run(empty, f"{ACTIVATE}\n{line}", RUNNER_IGNORE_BUSY="1"))


@pytest.mark.long
def test_the_call_from_python(empty):
    (call,) = re.findall(r"`(runner\.run\(.*?)`", README)
    script = f"import runner; print([result.status for result in {call}])"
    assert "['ok', 'ok']" in run(empty, f"{ACTIVATE}\npython -c {shlex.quote(script)}")


@pytest.fixture
def clone(tmp_path):
    subprocess.run(["git", "clone", "--quiet", ROOT, tmp_path], check=True)
    new_environment(tmp_path / ".venv", with_pip=True)
    return tmp_path


@pytest.mark.long
def test_make_run_in_a_new_clone(clone):
    run(clone, MAKE[0])
    check_the_first_sweep(clone)


@pytest.mark.long
@pytest.mark.parametrize("line", re.findall("`(pip install .*?)`", README))
def test_pip_installs_a_new_clone(clone, line):
    assert "resnet18" in run(clone, f"{ACTIVATE}\n{line} && cd docs && python -m runner list")
