import io
import sys
from pathlib import Path

from runner.cli.main import main


def run() -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A terminal may lack a letter of the user's text.
    return main(sys.argv[1:])


def console_script() -> int:
    """`runner`. Python puts a script's own folder on the path, where `python -m` puts the working one."""
    if not sys.flags.safe_path:
        sys.path[0] = str(Path.cwd())
    return run()


if __name__ == "__main__":
    sys.exit(run())
