"""`python -m runner clean [SWEEP ...]`: free the disk that weights and decoded data take."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from runner.cli.confirmation import is_confirmed
from runner.cli.flags import Parser
from runner.common.text import format_bytes, some_of
from runner.config.composer import Composer
from runner.config.locations import BUILT_IN
from runner.records.files import writing
from runner.records.outputs import OUTPUTS, SweepFolder
from runner.sweep.tidying import (
    cached_files,
    find_unlinked,
    is_running,
    plan_cleaning,
    size_of,
    stored_values,
)


def main(arguments: Sequence[str]) -> int:
    parser = Parser("clean", "Remove weights and decoded data. Results, logs and reports always stay.")
    add = parser.add_argument
    add("sweeps", nargs="*", metavar="SWEEP", help="a name or folder (default: all, and the decoded data)")
    add("--best", action="store_true", help="also remove each sweep's best weights")
    add("--yes", "-y", action="store_true", help="do not ask")
    flags = parser.parse_intermixed_args(arguments)

    # A link in outputs/ leads to a sweep that is stored elsewhere, and may be someone else's.
    own = [folder for folder in SweepFolder.stored() if folder.path.parent == OUTPUTS.resolve()]
    folders = list(dict.fromkeys([find_unlinked(name) for name in flags.sweeps] or own))
    plans = plan_cleaning(folders, keep_best=not flags.best)
    for plan in plans:
        trials = list(dict.fromkeys(f"#{file.relative_to(plan.folder.path).parts[0]}" for file in plan.files))
        parts = [f"remove {format_bytes(size_of(plan.files))} of weights, of {some_of(trials)}"] * bool(
            trials
        )
        if parts := parts + [f"keep {plan.kept}"] * bool(plan.kept):
            print(f"{plan.folder.argument}: {'; '.join(parts)}.")
    cached = [] if flags.sweeps or any(map(is_running, own)) else _announce_caches(own)

    if not (files := [*(file for plan in plans for file in plan.files), *cached]):
        print("There is nothing to remove.")
        return 0
    if flags.yes or is_confirmed(f"Remove {format_bytes(size_of(files))}?"):
        # A sweep may have been started again while the question waited.
        still = {*cached, *(file for plan in plan_cleaning(folders, not flags.best) for file in plan.files)}
        files = [file for file in files if file in still]
        freed = size_of(files)
        for file in files:
            with writing(file):
                file.unlink(missing_ok=True)
        print(f"Freed {format_bytes(freed)}.")
    return 0


def _announce_caches(folders: Sequence[SweepFolder]) -> list[Path]:
    used = {Path(value) for folder in folders for value in stored_values(folder, "data_dir")}
    files = cached_files([Composer([], root=BUILT_IN).spec([]).data_dir, *sorted(used)])
    by_folder: dict[Path, list[Path]] = defaultdict(list)
    for file in files:
        by_folder[file.parent].append(file)
    for folder, found in by_folder.items():
        print(
            f"{folder}: remove {format_bytes(size_of(found))} of decoded data, which is made again if needed."
        )
    return files
