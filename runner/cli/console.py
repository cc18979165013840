"""The Rich console that the commands print to."""

from rich.console import Console


class _Console(Console):
    def on_broken_pipe(self) -> None:
        self.quiet = True  # Keep training if the pipe closes, because the results go to files anyway.


def make_console(quiet: bool = False) -> Console:
    # Markup and emoji codes are off, because names and reasons contain the user's text.
    return _Console(markup=False, emoji=False, highlight=False, quiet=quiet)
