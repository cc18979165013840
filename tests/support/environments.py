"""Virtual environments for tests of installing. They borrow their dependencies, which weigh gigabytes."""

import subprocess
import sys
import venv


def new_environment(folder, with_pip=False):
    """Returns its Python. Borrowing does not bring along the checkout's own editable install."""
    venv.create(folder, with_pip=with_pip)
    (site,) = folder.glob("lib/python*/site-packages")
    borrowed = [path for path in sys.path if path.endswith("-packages")]
    (site / "borrowed.pth").write_text("\n".join(borrowed))
    return folder / "bin/python"


def install(python, package):
    options = ["--no-deps", "--ignore-installed"]
    subprocess.run(
        [sys.executable, "-m", "pip", "--python", python, "install", *options, package], check=True
    )
