"""What is checked before the first trial: the devices and the data."""

import json
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path

from runner.datasets.download import Progress, download_missing
from runner.datasets.files import read_files
from runner.errors import RequestError, TrialWarning
from runner.spec import Spec
from runner.sweep.children import Children
from runner.text import format_command, hide_passwords

_PROBE_SECONDS = 120


def check_devices(specs: Sequence[Spec], arguments: Sequence[str], children: Children) -> None:
    """Stop if no trial has its device. If some have, the others become `unsupported` rows."""
    names = sorted({spec.device for spec in specs})
    if {"auto", "cpu"} & set(names):
        return
    with tempfile.TemporaryDirectory() as scratch:
        answer = Path(scratch) / "answer.json"
        with children.start(
            "find_missing_devices", [str(answer), *names], Path(scratch) / "log", {}
        ) as child:
            child.wait(_PROBE_SECONDS)
        # If the probe itself failed, each trial will say what is wrong.
        missing: dict[str, str] = json.loads(answer.read_text()) if answer.exists() else {}
    if len(missing) == len(names):
        instead = ["device=auto" if word.startswith("device=") else word for word in arguments]
        if "device=auto" not in instead:
            instead.append("device=auto")
        reasons = "\n".join(f"device={name} is not available. {reason}" for name, reason in missing.items())
        command = hide_passwords(format_command(instead))
        raise RequestError(f"{reasons}\nTo use the best device that this machine has, run:\n\n  {command}")


def fetch_data(specs: Sequence[Spec], progress: Progress) -> None:
    needs = {(repr(spec.dataset.download), spec.data_dir): spec.dataset.download for spec in specs}
    for (_, data_dir), download in needs.items():
        if download is not None:
            download_missing(download, data_dir, progress)
            with warnings.catch_warnings(action="ignore", category=TrialWarning):  # Each trial reports these.
                read_files(download, data_dir)
