"""The name and the folder of a new sweep."""

import os
from contextlib import suppress

from runner.common.text import format_command
from runner.config.plan import Plan
from runner.errors import RequestError
from runner.records.outputs import OUTPUTS, SweepFolder, named_folder
from runner.records.result import Sweep


def check_name_is_free(plan: Plan) -> None:
    """Commands find a sweep by its name, so no two may share one."""
    if (label := plan.specs[0].name) is None:
        return
    for folder in SweepFolder.stored():
        if folder.path == named_folder(label).resolve() or _label_of(folder) == label:
            raise RequestError(
                f"The name '{label}' is taken by {os.path.relpath(folder.path)}. Give another name, "
                f"or first remove that sweep: {format_command(['delete', folder.argument])}"
            )


def create_folder(plan: Plan, sweep: Sweep) -> SweepFolder:
    """Also gives the sweep its `name=`."""
    sweep.label = plan.specs[0].name
    usual = named_folder(sweep.label) if sweep.label else OUTPUTS / sweep.name
    return SweepFolder.create(plan.chosen_folder() or usual)


def _label_of(folder: SweepFolder) -> str | None:
    with suppress(RequestError, OSError):
        return folder.read().label
    return None
