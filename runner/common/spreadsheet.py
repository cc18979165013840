"""Keeps users' text from running as a formula in a spreadsheet."""

import re

# A spreadsheet evaluates a cell that starts like this, even if the cell is quoted.
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")


def as_text_cell(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) else text
