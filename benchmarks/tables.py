"""Markdown tables, ready for docs/performance.md."""

# The row of a kernel profile that holds the total.
WHOLE_STEP = "the whole step"


def print_table(title: str, rows: list[dict[str, str]]) -> None:
    columns = [
        name for name in dict.fromkeys(name for row in rows for name in row) if any(r.get(name) for r in rows)
    ]
    lines = [columns, ["---"] * len(columns), *([row.get(name, "") for name in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print(f"{title}\n")
    for line in lines:
        print("|", " | ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)), "|")
    print(flush=True)
