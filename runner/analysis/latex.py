"""A comparison as a LaTeX table, which needs the package booktabs."""

import re
from collections.abc import Iterable

from runner.analysis import columns
from runner.analysis.captions import captions
from runner.analysis.comparison import Comparison
from runner.analysis.findings import shared_settings
from runner.analysis.ranking import rankings

_SPELLINGS = {
    **{character: f"\\{character}" for character in "#$%&_{}"},
    # A bracket or a star at the start of a row would be read as an argument of the line break before it.
    **{character: f"{{{character}}}" for character in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
    ">=": r"$\geq$",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "--": "-{}-",
    "±": r"$\pm$",
    columns.TIMES_OR_DIVIDED: r"${\times}/{\div}$",
}
_SPECIAL = re.compile("|".join(map(re.escape, _SPELLINGS)))


def as_latex(comparison: Comparison) -> str:
    rows = comparison.rows
    labels = columns.row_labels(comparison)
    # A trial's number means nothing in a paper, but its sweep's letter and its marks do.
    marks = [re.sub(r"\d", "", label) for label in labels]
    names = ({"": marks} if any(marks) else {}) | columns.setting_columns(comparison)
    costs = columns.metric_columns(comparison)
    kept = (columns.SPEED, columns.MEMORY, columns.TO_TARGET)
    figures = columns.score_table(comparison, brief=True)
    figures.pop(columns.SCORE_VERDICT, None)
    figures |= {column.heading: costs[column.heading] for column in kept if column.heading in costs}
    cells = {heading: list(map(_escape, texts)) for heading, texts in (names | figures).items()}

    winners = [found for found in rankings(comparison) if len(found.rows) > 1 and not found.caveat]
    for ranking in winners:
        scores, place = cells[columns.score_column(ranking.monitor.name).heading], rows.index(ranking.winner)
        scores[place] = rf"\textbf{{{scores[place]}}}"
    sentences = [
        *(f"{text}." for text in [shared_settings(comparison), *columns.sweep_legend(comparison)] if text),
        *captions(comparison, with_ratios=False, with_energy_method=False),
        *(["The best mean validation score is in bold."] if winners else []),
    ]
    lines = [
        r"% Needs \usepackage{booktabs}",
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{_escape(' '.join(sentences))}}}",
        rf"\begin{{tabular}}{{{'l' * len(names)}{'r' * len(figures)}}}",
        r"\toprule",
        _line(map(_escape, cells)),
        r"\midrule",
        *map(_line, zip(*cells.values(), strict=True)),
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _line(cells: Iterable[str]) -> str:
    return " & ".join(cells) + r" \\"


def _escape(text: str) -> str:
    return _SPECIAL.sub(lambda found: _SPELLINGS[found[0]], " ".join(text.split()))
