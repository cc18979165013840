import gc
import io
import sys
from contextlib import nullcontext
from pathlib import Path

from runner.cli.main import main, will_train
from runner.sweep.children import head_start

# Imports make many objects and no garbage, and Python's default of 700 has them walked again and again.
_NEW_OBJECTS_PER_COLLECTION = 50_000


def run() -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A terminal may lack a letter of the user's text.
    gc.set_threshold(_NEW_OBJECTS_PER_COLLECTION)
    with head_start() if will_train(sys.argv[1:]) else nullcontext():
        status = main(sys.argv[1:])
    gc.freeze()  # Or Python would walk all of MLflow once more as it exits.
    return status


def console_script() -> int:
    """`runner`. Python puts a script's own folder on the path, where `python -m` puts the working one."""
    if not sys.flags.safe_path:
        sys.path[0] = str(Path.cwd())
    return run()


if __name__ == "__main__":
    sys.exit(run())
