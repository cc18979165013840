"""Rows of wrapped text with a heading on the left, as `doctor` and `export` print them."""

import shutil
import textwrap

_INDENT = 12


def print_row(heading: str, *lines: str) -> None:
    width = max(60, shutil.get_terminal_size().columns)
    wrapper = textwrap.TextWrapper(width, subsequent_indent=" " * _INDENT, break_on_hyphens=False)
    for number, line in enumerate(lines):
        wrapper.initial_indent = ("" if number else heading).ljust(_INDENT)
        print(wrapper.fill(line), flush=True)


def print_download(name: str, done: int, size: int | None) -> None:
    if done == size:
        print_row("downloaded", name)
