import csv
import io
import shutil

import pytest

import runner
from tests.support import command


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_the_real_command_writes_a_row_for_each_image(pets, tmp_path):
    shutil.copytree(pets.val, tmp_path / "new")
    done = command(
        tmp_path, "predict", str(pets.folder.path), "new", "--out", "answers/all.csv", "device=cpu"
    )
    assert done.returncode == 0, done.stderr
    rows = rows_of((tmp_path / "answers/all.csv").read_text())
    expected = runner.load(pets.folder.path).predict(pets.val)
    assert [row["input"] for row in rows[2:4]] == ["new/=owl/2.png", "new/cat/0.png"]
    assert [row["prediction"].lstrip("'") for row in rows] == list(expected.prediction)
    assert [float(row["probability"]) for row in rows] == pytest.approx(list(expected.probability), abs=1e-6)


def test_names_that_look_like_formulas_stay_text(pets, cli, tmp_path):
    shutil.copy(pets.val / "=owl/0.png", tmp_path / '=1+1,"x".png')
    (row,) = rows_of(cli("predict", pets.folder.path, '=1+1,"x".png').out)
    assert (row["input"], row["prediction"]) == ('\'=1+1,"x".png', "'=owl")


@pytest.mark.parametrize("out", [(), ("--out", "old.csv")])
def test_a_run_that_fails_late_writes_nothing(pets, cli, tmp_path, out):
    (shutil.copytree(pets.val, tmp_path / "new") / "z.png").write_bytes(b"damaged")
    (tmp_path / "old.csv").write_text("earlier answers")
    done = cli("predict", pets.folder.path, "new", *out)
    assert (done.status, done.out) == (2, "")
    assert "new/z.png" in done.err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["new", "old.csv"]
    assert (tmp_path / "old.csv").read_text() == "earlier answers"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("list.csv", "--out", "link.csv"), "is the input"),
        (("empty", "--out", "photo.png"), "not a CSV file"),
        (("empty",), "holds no inputs"),
        (("absent",), "Cannot read absent"),
        (("empty", "--length", "5"), "for language models"),
        (("empty", "lr=1"), "lr cannot be changed"),
        (("empty", "device=cuda:99"), "not available"),
    ],
)
def test_a_wrong_request_gets_one_message(pets, cli, tmp_path, arguments, message):
    (tmp_path / "empty").mkdir()
    (tmp_path / "list.csv").write_text("path\n")
    (tmp_path / "link.csv").symlink_to("list.csv")
    done = cli("predict", pets.folder.path, *arguments)
    assert done.status == 2
    assert message in done.err
    assert (tmp_path / "list.csv").read_text() == "path\n"


def test_a_table_may_list_images_or_prompts(pets, writer, cli, tmp_path):
    (tmp_path / "list.csv").write_text("id;file\n7;dog/1.png\n8;cat/0.png\n")
    rows = rows_of(cli("predict", pets.folder.path, "list.csv", f"dataset.image_dir={pets.val}").out)
    expected = runner.load(pets.folder.path).predict([pets.val / "dog/1.png", pets.val / "cat/0.png"])
    assert [(row["input"], row["prediction"]) for row in rows] == list(
        zip(expected.input, expected.prediction, strict=True)
    )
    (tmp_path / "prompts.jsonl").write_text(
        '{"id": 1, "prompt": "the qu"}\n{"id": 2, "prompt": "quick br"}\n'
    )
    done = cli("predict", writer.folder.path, "prompts.jsonl", "--length", 3, "--temperature", 0)
    assert rows_of(done.out) == [{"input": "0", "prediction": "ick"}, {"input": "1", "prediction": "own"}]


def test_a_language_model_continues_a_prompt(writer, cli):
    done = cli("predict", writer.folder.path, "the quick b", "--length", 19, "--temperature", 0)
    assert done.out == "the quick brown fox, the quick\n"
    assert "'Z'" in cli("predict", writer.folder.path, "the Z").err


def test_a_continuation_depends_on_the_seed_and_not_on_other_prompts(writer, device):
    model = runner.load(writer.folder.path, device=device)

    def sample(prompts, seed):
        return model.predict(prompts, length=12, temperature=5, seed=seed).prediction.iloc[-1]

    assert sample("fox", seed=1) == sample(["the", "fox"], seed=1) != sample("fox", seed=2)
