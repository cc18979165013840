"""Where runs are stored, and the links that show them. Quick to import: no MLflow."""

import os
from pathlib import Path
from urllib.parse import quote, urlencode

from runner.outputs import OUTPUTS
from runner.result import Sweep
from runner.spec import TrackingSpec

DATABASE = OUTPUTS / "mlflow.db"
ARTIFACTS = OUTPUTS / "artifacts"


def chosen_uri(tracking: TrackingSpec) -> str | None:
    """None stands for the database in outputs/, wherever that folder is moved."""
    return tracking.uri or os.environ.get("MLFLOW_TRACKING_URI") or None


def sqlite_uri(path: Path) -> str:
    # Unescaped, a `%20` or a `?` in a folder's name would open another file.
    return f"sqlite:///{quote(str(path.absolute()))}"


def is_server(uri: str | None) -> bool:
    return uri is not None and uri.startswith(("http://", "https://"))


def sweep_filter(sweep: Sweep) -> str:
    return f"tags.sweep = '{sweep.name}'"


def sweep_link(address: str, sweep: Sweep) -> str:
    # Without `workflowType` the UI opens on its page for language-model traces, which shows no runs.
    query = urlencode({"workflowType": "machine_learning", "viewStateShareKey": sweep.name})
    return f"{address.rstrip('/')}/#/experiments/{sweep.experiment_id}/runs?{query}"
