"""The tutorial is followed as it is written, in an empty folder."""

import csv
import re
import runpy
import shlex

import pytest

from tests.docs.pages import ROOT, nodes, parsed, text_of
from tests.support import command


def table_in(output):
    """The headings of the printed table, and the label of each row."""
    headings, rows = re.search(r"^ *(#  .*)\n─+\n((?: *[AB]?\d+  .*\n)+)", output, re.MULTILINE).groups()
    # Only some machines have an energy counter.
    headings = [heading for heading in headings.split() if heading not in ("J/sample", "watts")]
    return headings, [row.split()[0] for row in rows.splitlines()]


@pytest.mark.long
def test_each_command_works_and_prints_the_table_that_follows_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RUNNER_DATA", str(tmp_path / "data"))
    follow_tutorial(tmp_path, lambda line: run(shlex.split(line), tmp_path))


def follow_tutorial(folder, run_line):
    outputs, tables = [], []
    for block in nodes(parsed(ROOT / "docs/tutorial.md"), "fence"):
        if block.info in ("python", "yaml"):
            file = folder / text_of(block.previous_sibling).removesuffix(":")
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(block.content)
        elif block.info == "sh":
            outputs += map(run_line, block.content.splitlines())
        elif block.info == "text":
            tables.append((table_in(outputs[-1]), table_in(block.content)))

    assert len(tables) == 4
    assert [printed for printed, _ in tables] == [shown for _, shown in tables]
    assert (folder / "outputs/first/report.html").is_file()
    with (folder / "sevens.csv").open() as file:
        predictions = [row["prediction"] for row in csv.DictReader(file)]
    assert predictions.count("7") > 0.9 * len(list(folder.glob("handwriting/7/*")))
    assert "chance" not in "".join(outputs)


def run(words, folder):
    match words:
        case ["python", "-m", "runner", *arguments]:
            done = command(folder, *arguments)
            assert done.returncode == 0, done.stdout + done.stderr
            return done.stdout
        case ["python", script]:
            runpy.run_path(script)
            return ""
    pytest.fail(f"The test cannot run {words}")
