"""The terminal."""

from rich.console import Console


class _Console(Console):
    def on_broken_pipe(self) -> None:
        self.quiet = True  # A sweep goes on when its reader leaves; the files are the record.


def make_console(quiet: bool = False) -> Console:
    # No markup or emoji codes: names and reasons hold the user's text.
    return _Console(markup=False, emoji=False, highlight=False, quiet=quiet)
