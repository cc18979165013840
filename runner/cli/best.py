"""`python -m runner best [SWEEP]`: a sweep's winner, and the command that repeats it."""

import os
from collections.abc import Sequence
from pathlib import Path

from runner.analysis import notes
from runner.analysis.columns import MEMORY, SPEED, score_column
from runner.analysis.comparison import Comparison
from runner.analysis.findings import best_scores
from runner.analysis.ranking import Ranking, stored_rankings
from runner.analysis.search_findings import best_found
from runner.analysis.stored import read_sweep
from runner.analysis.tune_findings import SUPERLATIVES
from runner.cli.flags import Parser, hydra_parser
from runner.common.redaction import hide_secrets, with_secrets
from runner.common.text import as_started, format_command
from runner.config.repeating import overrides_for
from runner.config.stored import stored_spec
from runner.errors import RequestError
from runner.records.outputs import SweepFolder, enter_project
from runner.records.result import Sweep


def main(arguments: Sequence[str]) -> int:
    parser = Parser("best", "Show the setting with the best validation score, and how to train it again.")
    parser.add_argument("sweep", nargs="?", help="a sweep's name or folder (default: the latest)")
    folder = SweepFolder.find(parser.parse_args(arguments).sweep)
    tuning = read_sweep(folder, with_curves=False).tuning
    if tuning and tuning.command:
        print(f"To train with the {SUPERLATIVES[tuning.objective]} setting that fits:")
        print(as_started(tuning.command))
        return 0

    comparison, rankings = stored_rankings(folder)
    here = Path.cwd()
    enter_project(folder)
    for sentence in [*notes.sweep_warnings(comparison), *best_found(comparison), *best_scores(comparison)]:
        print(sentence)
    for ranking in rankings:
        _print_winner(comparison, ranking, here)
    return 0


def _print_winner(comparison: Comparison, ranking: Ranking, here: Path) -> None:
    row, name = ranking.winner, ranking.monitor.name
    columns = (score_column(name), score_column(name, "test"), *[SPEED] * (not row.is_busy), MEMORY)
    figures = ", ".join(f"{column.heading} {text}" for column in columns if (text := column.text(row)))
    caveat = f", but {ranking.caveat}" if ranking.caveat else ""
    print(f"Best by val {name}: #{row.label}, {comparison.name(row)}{caveat}")
    print(f"  {figures}{f' (n={row.ok_draws})' * (row.planned_draws > 1)}")
    path = os.path.relpath(ranking.best_trial.folder.path, here)
    print(f"Its best trial: {path}")
    if ranking.best_trial.folder.code_dir.is_dir():
        print(f"To run that again with its stored code:\n{format_command(['rerun', path])}")
    try:
        command = _command(ranking)
    except RequestError as error:
        print(hide_secrets(f"There is no command that repeats it. {error}"))
    else:
        print(f"To repeat it{f', in {Path.cwd()}' * (Path.cwd() != here)}:\n{command}")


def _command(ranking: Ranking) -> str:
    record, seeds = ranking.winner.sweep.record, ranking.winner.seeds
    spec = stored_spec(ranking.best_trial.folder, with_secrets(record.changes))
    config_dir = _config_dir(record)
    words = overrides_for(spec, record.keys, config_dir)
    if len(seeds) > 1:
        words = [
            *(word for word in words if not word.startswith("seed=")),
            f"seed={','.join(map(str, seeds))}",
        ]
    return hide_secrets(format_command([*(["--config-dir", config_dir] if config_dir else []), *words]))


def _config_dir(record: Sweep) -> str | None:
    given: str | None = hydra_parser().parse_known_intermixed_args(record.arguments)[0].config_dir
    return given
