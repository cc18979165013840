import hashlib

from runner.analysis.provenance import changes_since, code_diffs, differences
from runner.analysis.report.page import render
from tests.support.stored import HOSTILE, compared, store, trial


def with_code(path, source, name="mine.py"):
    checksum = hashlib.sha256(source.encode()).hexdigest()
    folder = store(path, [trial(provenance={"code": {name: checksum}})])
    folder.trial(0).code_dir.mkdir()
    (folder.trial(0).code_dir / name).write_text(source)
    return folder


def test_equal_records_get_no_word(tmp_path):
    same = [trial(provenance={"code": {"a.py": "1"}, "packages": {"timm": "1.0"}, "data": "1"})]
    assert not list(differences(compared(store(tmp_path / "a", same), store(tmp_path / "b", same))))


def test_data_and_packages_that_differ_are_named(tmp_path):
    before = [trial(provenance={"packages": {"timm": "1.0", "rich": "3"}, "data": "1"})]
    after = [
        trial({"seed": 1}, provenance={"packages": {"timm": "1.1"}, "data": "2"}),
        trial({"dataset.limit": 5}, provenance={"data": "3"}),
    ]
    assert list(differences(compared(store(tmp_path / "a", before), store(tmp_path / "b", after)))) == [
        "The data differs, though its settings do not: #A0 against #B0.",
        "Packages differ. timm: 1.0 (#A0) against 1.1 (#B0).",
    ]


def test_a_trial_without_a_record_is_not_taken_for_equal(tmp_path):
    comparison = compared(store(tmp_path / "a", [trial()]), with_code(tmp_path / "b", "x = 1"))
    assert list(differences(comparison)) == ["Some trials were stored without their code, so it may differ."]


def test_code_stays_text(tmp_path):
    comparison = compared(with_code(tmp_path / "a", "x = 1"), with_code(tmp_path / "b", f"{HOSTILE}\x1b[2J"))
    ((*_, added),) = code_diffs(comparison)
    assert added == f"+{HOSTILE}\ufffd[2J"
    assert "+&lt;img src=x&gt;" in render(comparison)


def test_a_strangers_sweep_cannot_show_files_outside_it(tmp_path):
    (tmp_path / "private.py").write_text("secret")
    mine, linked = with_code(tmp_path / "a", "x = 1"), with_code(tmp_path / "b", "x = 2")
    (linked.trial(0).code_dir / "mine.py").unlink()
    (linked.trial(0).code_dir / "mine.py").symlink_to(tmp_path / "private.py")
    assert not list(code_diffs(compared(mine, linked)))
    climbing = [with_code(tmp_path / name, name, "../../outside.py") for name in "cd"]
    assert not list(code_diffs(compared(*climbing)))


def test_one_changed_cell_changes_a_tables_fingerprint_and_the_seed_does_not(train, tmp_path):
    rows = [f"{n},{n * 7 % 11},{n * 2.5}" for n in range(300)]

    def fingerprint(*overrides):
        (tmp_path / "t.csv").write_text("\n".join(["a,b,y", *rows]))
        table = ("dataset=table", f"dataset.path={tmp_path}/t.csv", "dataset.target=y", "task=regression")
        return train(*table, *overrides).result.provenance.data

    first = fingerprint()
    assert fingerprint("seed=1") == first
    rows[150] = "150,3,375.0"
    assert fingerprint() != first


def test_a_rerun_is_told_of_other_data_and_packages():
    original, again, other = (
        trial(settings, provenance={"packages": {"timm": version}, "data": data})[0]
        for settings, version, data in [
            ({}, "1", "a"),
            ({"seed": 1}, "2", "b"),
            ({"dataset.limit": 5}, "1", "c"),
        ]
    )
    assert list(changes_since(original, again)) == ["the data has changed", "timm has gone from 1 to 2"]
    assert not list(changes_since(original, other))


def test_the_rerun_of_one_fold_shows_its_score(tmp_path):
    (row,) = compared(
        store(tmp_path / "a", [trial({"folds": 5, "dataset.folds": 5, "dataset.fold": 3})])
    ).rows
    assert (row.is_whole, row.score.mean) == (True, 0.9)
