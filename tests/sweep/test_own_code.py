"""The copying and importing of the user's modules, each time in a process of its own."""

import os
import subprocess
import sys

from runner.common import own_code
from runner.records.outputs import TrialFolder
from runner.records.result import Result
from runner.sweep.provenance import add_code
from tests.support import ROOT


def run(folder, code, **variables):
    script = f"from runner.common.targets import search_own_folder; search_own_folder(['vendored']); {code}"
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    environment = os.environ | {"PYTHONPATH": paths} | {name: str(value) for name, value in variables.items()}
    return subprocess.check_output(
        [sys.executable, "-P", "-c", script], cwd=folder, env=environment, text=True
    )


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_packages_come_back_as_they_were_and_libraries_are_not_copied(tmp_path):
    package = {"a/__init__.py": "from .b.c import X", "a/b/c.py": "import library, yaml\nX = 1"}
    write(tmp_path, package | {"vendored/library.py": "", "vendored/library-1.dist-info/METADATA": ""})
    run(tmp_path, "import a", **{own_code.COPY_TO: tmp_path / "code"})
    assert own_code.checksums(tmp_path / "code").keys() == package.keys()

    write(tmp_path, {"a/b/c.py": "X = 2", "a/new.py": "Y = 3"})
    printed = run(
        tmp_path, "import a.new; print(a.X, a.new.Y, a.__file__)", **{own_code.IMPORT_FROM: tmp_path / "code"}
    )
    assert printed.split() == ["1", "3", str(tmp_path / "a/__init__.py")]
    assert not list(tmp_path.glob("code/**/__pycache__"))


def test_code_past_the_limit_is_named_and_leaves_its_checksum(tmp_path):
    write(tmp_path, {"small.py": "", "large.py": "#" * (own_code.MAX_BYTES + 1)})
    trial, result = TrialFolder(tmp_path / "0"), Result(status="ok", config={})
    run(tmp_path, "import large, small", **{own_code.COPY_TO: trial.code_dir})
    add_code(result, trial, {})
    assert result.provenance.code == {
        name: own_code.checksums(tmp_path)[name] for name in ("large.py", "small.py")
    }
    assert result.warnings == ["Its code is over 5.00 MB, so large.py is not stored."]
    assert sum(file.stat().st_size for file in trial.code_dir.iterdir()) < 100
