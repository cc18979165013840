"""Where runs are stored, and the links that show them. Quick to import: no MLflow."""

import os
import re
from pathlib import Path
from urllib.parse import quote, urlencode

from runner.common.redaction import HIDDEN, hide_secrets, with_secrets
from runner.errors import RequestError
from runner.records.outputs import OUTPUTS
from runner.records.result import Sweep
from runner.spec import TrackingSpec

DATABASE = OUTPUTS / "mlflow.db"
ARTIFACTS = OUTPUTS / "artifacts"


def chosen_uri(tracking: TrackingSpec) -> str | None:
    """None stands for the database in outputs/, wherever that folder is moved."""
    return _checked(tracking.uri or os.environ.get("MLFLOW_TRACKING_URI") or None)


def stored_uri(sweep: Sweep, given: str | None = None) -> str | None:
    """Where a stored sweep is tracked. Its record has no password, so that must be supplied again."""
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
    # Unescaped, a `%20` or a `?` in a folder's name would open another file.
    return f"sqlite:///{quote(str(path.absolute()))}"


def is_server(uri: str | None) -> bool:
    return uri is not None and uri.startswith(("http://", "https://"))


def is_remote(uri: str | None) -> bool:
    """A server or a database, either of which may keep its caller waiting."""
    return uri is not None and "://" in uri and not uri.startswith(("sqlite:", "file:"))


def _checked(uri: str | None) -> str | None:
    if uri and re.fullmatch(r"[\w.-]+:[0-9]+(/.*)?", uri):
        raise RequestError(f"The tracking address '{uri}' has no scheme. Write http://{uri} or https://{uri}")
    return uri


def sweep_filter(sweep: Sweep) -> str:
    return f"tags.sweep = '{sweep.name}'"


def sweep_link(address: str, sweep: Sweep) -> str:
    # Without `workflowType` the UI opens on its page for language-model traces, which shows no runs.
    query = urlencode({"workflowType": "machine_learning", "viewStateShareKey": sweep.name})
    address = re.sub(r"(?<=://)[^/]*@", "", address)  # The browser asks for the password itself.
    return f"{address.rstrip('/')}/#/experiments/{sweep.experiment_id}/runs?{query}"
