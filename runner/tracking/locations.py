"""Where runs are stored, and the links that show them. This module does not import MLflow, which is slow."""

import json
import os
import re
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from urllib.parse import quote, urlencode

from runner.common.redaction import HIDDEN, hide_secrets, with_secrets
from runner.errors import RequestError
from runner.records.outputs import OUTPUTS
from runner.records.result import Sweep
from runner.spec import TrackingSpec

DATABASE = OUTPUTS / "mlflow.db"
ARTIFACTS = OUTPUTS / "artifacts"
# Without this the UI opens its pages for language-model traces, which show no runs.
_TRAINING_PAGES = {"workflowType": "machine_learning"}

# Receives a sentence for the user about something that was repaired or changed in a store.
Notify = Callable[[str], None]


def chosen_uri(tracking: TrackingSpec) -> str | None:
    """The store for a new sweep. None means the database in outputs/, wherever that folder is moved."""
    return _checked(tracking.uri or os.environ.get("MLFLOW_TRACKING_URI") or None)


def stored_uri(sweep: Sweep, given: str | None = None) -> str | None:
    """The store of an existing sweep. Its record holds no password, so the user must supply that again."""
    if given or sweep.tracking_uri is None:
        return _checked(given or None)
    from_environment = os.environ.get("MLFLOW_TRACKING_URI", "")
    if hide_secrets(from_environment) == sweep.tracking_uri:
        return from_environment
    if HIDDEN in sweep.tracking_uri:
        raise RequestError(
            f"The sweep is tracked at {sweep.tracking_uri}, whose password is not stored. "
            "Set MLFLOW_TRACKING_URI to the full address."
        )
    return str(with_secrets(sweep.tracking_uri))


def sqlite_uri(path: Path) -> str:
    # Without escaping, a `%20` or a `?` in a folder's name would open a different file.
    return f"sqlite:///{quote(str(path.absolute()))}"


def is_sqlite(uri: str | None) -> bool:
    return _scheme(uri) == "sqlite"


def is_shared_database(uri: str | None) -> bool:
    return _scheme(uri) in ("postgresql", "mysql", "mssql")


def is_databricks(uri: str | None) -> bool:
    return uri == "databricks" or _scheme(uri) == "databricks"


def is_remote(uri: str | None) -> bool:
    """Whether the store is reached over a network, and so may keep its caller waiting."""
    return is_databricks(uri) or _scheme(uri) not in ("", "file", "sqlite")


def is_server(uri: str | None) -> bool:
    """Whether the store has its own artifact storage and UI: `mlflow server`, Databricks, Azure ML, ..."""
    return is_remote(uri) and not is_shared_database(uri)


def _scheme(uri: str | None) -> str:
    """The scheme without a database driver: `postgresql` for `postgresql+psycopg2://...`."""
    found = re.match(r"([a-z][\w.-]*)(\+[\w.+-]+)?:", uri or "", re.IGNORECASE)
    return found[1].lower() if found else ""


def _checked(uri: str | None) -> str | None:
    if uri and re.fullmatch(r"[\w.-]+:[0-9]+(/.*)?", uri):
        raise RequestError(f"The tracking address '{uri}' has no scheme. Write http://{uri} or https://{uri}")
    return uri


def sweep_filter(sweep: Sweep) -> str:
    return f"tags.sweep = '{sweep.name}'"


def view_key(sweeps: Sequence[Sweep]) -> str:
    """The key of the sweeps' saved view. For several, it is also a tag that all their runs have."""
    names = " ".join(sorted(sweep.name for sweep in sweeps))
    return names if len(sweeps) == 1 else f"comparison_{zlib.crc32(names.encode()):08x}"


def view_filter(sweeps: Sequence[Sweep]) -> str:
    return sweep_filter(sweeps[0]) if len(sweeps) == 1 else f"tags.{view_key(sweeps)} LIKE '%'"


def table_page(sweeps: Sequence[Sweep]) -> str:
    query = _TRAINING_PAGES | {"viewStateShareKey": view_key(sweeps)}
    ids = sorted({str(sweep.experiment_id) for sweep in sweeps})
    if len(ids) == 1:
        return f"#/experiments/{ids[0]}/runs?{urlencode(query)}"
    return f"#/compare-experiments/s?{urlencode(query | {'experiments': json.dumps(ids)})}"


def report_page(sweep: Sweep, run_id: str) -> str:
    run = f"#/experiments/{sweep.experiment_id}/runs/{run_id}"
    return f"{run}/artifacts/report.html?{urlencode(_TRAINING_PAGES)}"


def sweep_link(address: str, sweep: Sweep, *others: Sweep) -> str:
    """The page that shows the sweeps' runs, or a description where the service's web address is unknown."""
    if _scheme(address) not in ("http", "https"):
        runs = view_filter([sweep, *others])
        return f"The experiment '{sweep.experiment}' at {hide_secrets(address)}, with {runs}"
    address = re.sub(r"(?<=://)[^/]*@", "", address)  # The browser asks for the password itself.
    return f"{address.rstrip('/')}/{table_page([sweep, *others])}"
