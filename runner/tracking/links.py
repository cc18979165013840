"""The link that opens sweeps in MLflow, and how to make it work. This module does not import MLflow."""

from collections.abc import Sequence
from dataclasses import dataclass

from runner.common.text import format_command
from runner.records.outputs import SweepFolder
from runner.records.result import Sweep
from runner.tracking import server
from runner.tracking.locations import is_server, sweep_link, view_key


@dataclass(frozen=True)
class Link:
    heading: str
    url: str


def link_to_sweep(sweep: Sweep) -> Link | None:
    """None until the store has been reached."""
    uri = sweep.tracking_uri
    if sweep.experiment_id is None:
        return None
    if is_server(uri):
        return Link("Open it in MLflow:", sweep_link(str(uri), sweep))
    if port := server.running_port(uri):
        return Link("Open it in MLflow:", sweep_link(server.address(port), sweep))
    heading = f"Start MLflow with `{format_command(['ui'])}`, and this link opens the sweep:"
    return Link(heading, sweep_link(server.address(server.next_port(uri)), sweep))


def link_to_comparison(folders: Sequence[SweepFolder]) -> Link:
    """The view of several sweeps. It is `ui` that brings them into one store and saves the view."""
    sweeps = [folder.read() for folder in folders]
    command = format_command(["ui", *(folder.argument for folder in folders)])
    heading = f"Run `{command}`, and this link opens them in MLflow:"
    uri = common_store(sweeps)
    if is_server(uri):
        return Link(heading, sweep_link(str(uri), *sweeps))
    # The ids of the experiments are not known yet, so keep_view.js looks the view up by its key.
    port = server.running_port(uri) or server.next_port(uri)
    return Link(heading, f"{server.address(port)}/#/?viewStateShareKey={view_key(sweeps)}")


def common_store(sweeps: Sequence[Sweep]) -> str | None:
    """The store that holds all of them, without its password. Otherwise None, for the one in outputs/."""
    first, *others = {sweep.tracking_uri for sweep in sweeps}
    is_unsent = is_server(first) and len(sweeps) > 1 and any(sweep.experiment_id is None for sweep in sweeps)
    return None if others or is_unsent else first
