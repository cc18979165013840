import io
import sys

from runner.cli.main import main

if __name__ == "__main__":
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A terminal may lack a letter of the user's text.
    sys.exit(main(sys.argv[1:]))
