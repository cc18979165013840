"""`python -m runner sync [SWEEP ...]`: rebuild MLflow from the files."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from runner.cli.flags import Parser, split_settings
from runner.common.redaction import hide_secrets
from runner.config.stored import read_changes
from runner.errors import RequestError, StorageError
from runner.records.outputs import SweepFolder
from runner.sweep import recovery
from runner.tracking.locations import DATABASE, stored_uri


def main(arguments: Sequence[str]) -> int:
    parser = Parser("sync", "Give MLflow whatever it lacks of the stored sweeps. Safe to repeat.")
    parser.add_argument("sweeps", nargs="*", metavar="SWEEP", help="a name or folder (default: all)")
    parser.epilog = "tracking.uri=URI sends them to that store, in place of the one that each was tracked in."
    words, settings = split_settings(arguments)
    names = parser.parse_args(words).sweeps
    given = read_changes(settings, ["tracking.uri"]).get("tracking.uri")
    folders = [SweepFolder.find(name) for name in names] or SweepFolder.stored() or [SweepFolder.find()]

    # Imported here because MLflow takes seconds to load.
    from runner.tracking.store import renew_if_damaged

    if given is None and (DATABASE.exists() or not all(map(_is_tracked_elsewhere, folders))):
        renew_if_damaged(print)
    failed = False
    for folder in folders:
        try:
            print(f"{folder.argument}: {_sync(folder, given)}")
        except RequestError as error:
            print(f"{folder.argument}: {error}", file=sys.stderr)
            failed = True
    return int(failed)


def _is_tracked_elsewhere(folder: SweepFolder) -> bool:
    with suppress(RequestError):
        return folder.read().tracking_uri is not None
    return False


def _sync(folder: SweepFolder, given: str | None) -> str:
    sweep = folder.read()
    uri = stored_uri(sweep, given)
    with ExitStack() as claim:
        with suppress(StorageError):  # A read-only folder cannot be locked, but can still be synced.
            claim.enter_context(recovery.claiming(folder))
        mirror = recovery.sync(folder, uri)
        mirror.log_models()
        if given and not mirror.problem:
            folder.write(folder.read().model_copy(update={"tracking_uri": hide_secrets(given)}))
    if mirror.problem:
        raise RequestError(f"MLflow did not get everything: {mirror.problem}")
    added = f"{mirror.created} run{'s' * (mirror.created != 1)} added." if mirror.created else "up to date."
    return " ".join([added, *mirror.notes])
