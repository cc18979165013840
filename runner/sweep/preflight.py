"""What is checked before the first trial: the devices and the data."""

import json
import warnings
from collections.abc import Sequence

from runner.datasets.download import Progress, download_missing
from runner.datasets.files import read_files
from runner.errors import RequestError, TrialWarning
from runner.redaction import hide_secrets
from runner.spec import Spec
from runner.sweep.children import Children, NoAnswerError
from runner.text import format_command

PROBE_SECONDS = 120


def missing_devices(names: Sequence[str], children: Children) -> dict[str, str]:
    """Why each of these that cannot be used is missing."""
    return dict(json.loads(children.ask("find_missing_devices", names, {}, PROBE_SECONDS)))


def check_devices(specs: Sequence[Spec], arguments: Sequence[str], children: Children) -> None:
    """Stop if no trial has its device. If some have, the others become `unsupported` rows."""
    names = sorted({spec.device for spec in specs})
    if {"auto", "cpu"} & set(names):
        return
    try:
        missing = missing_devices(names, children)
    except NoAnswerError:
        return  # Each trial will say what is wrong.
    if len(missing) == len(names):
        instead = ["device=auto" if word.startswith("device=") else word for word in arguments]
        if "device=auto" not in instead:
            instead.append("device=auto")
        reasons = "\n".join(f"device={name} is not available. {reason}" for name, reason in missing.items())
        command = hide_secrets(format_command(instead))
        raise RequestError(f"{reasons}\nTo use the best device that this machine has, run:\n\n  {command}")


def fetch_data(specs: Sequence[Spec], progress: Progress) -> None:
    needs = {(repr(spec.dataset.download), spec.data_dir): spec.dataset.download for spec in specs}
    for (_, data_dir), download in needs.items():
        if download is not None:
            download_missing(download, data_dir, progress)
            with warnings.catch_warnings(action="ignore", category=TrialWarning):  # Each trial reports these.
                read_files(download, data_dir)
