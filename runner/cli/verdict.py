"""A recipe's verdict in the terminal."""

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table

from runner.analysis.comparison import Comparison
from runner.analysis.reproduction_tables import blocks, headline
from runner.cli.table import WIDTH, print_sentences
from runner.records.recipe import Reproduction

_STYLES = {"matches": "bold green", "differs": "bold red", "not comparable": "bold yellow"}


def print_verdict(console: Console, reproduction: Reproduction, comparison: Comparison) -> None:
    console.print()
    print_sentences(console, [f"Source: {reproduction.source}"], "dim")
    for block in blocks(reproduction, comparison):
        print_sentences(console, [block.sentence])
        if block.table:
            table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 0, 0, 1))
            for number, name in enumerate(block.table[0]):
                table.add_column(name, justify="right" if number else "left", overflow="fold")
            for row in block.table[1:]:
                table.add_row(*row)
            console.print(Padding(table, (0, 0, 1, 2), expand=False), width=min(WIDTH, console.width))
    print_sentences(console, (f"Deviation: {sentence}" for sentence in reproduction.deviations), "dim")
    print_sentences(console, [headline(reproduction)], _STYLES[reproduction.verdict])
    console.print()
