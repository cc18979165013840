"""`python -m runner ui [SWEEP]`: open a sweep in MLflow."""

import webbrowser
from collections.abc import Sequence
from contextlib import suppress

from runner.cli.flags import Parser
from runner.common.locks import is_held
from runner.errors import RequestError
from runner.records.outputs import SweepFolder, enter_project
from runner.sweep import recovery
from runner.tracking import server
from runner.tracking.locations import is_server, stored_uri, sweep_link


def main(arguments: Sequence[str]) -> int:
    parser = Parser("ui", "Start MLflow's UI on this machine and open a sweep in it.")
    parser.add_argument("sweep", nargs="?", help="a sweep's name or folder (default: the latest)")
    parser.add_argument("--port", type=int, help="the port to serve on (default: a free one)")
    parser.add_argument("--no-browser", action="store_true", help="only print the link")
    flags = parser.parse_args(arguments)

    folder = SweepFolder.find(flags.sweep)
    enter_project(folder)
    sweep = folder.read()
    uri = sweep.tracking_uri if is_server(sweep.tracking_uri) else stored_uri(sweep)
    if not is_server(uri) and not is_held(folder.marker):
        # The folder may have been moved, or the sweep copied in from another machine.
        mirror = recovery.sync(folder, uri)
        if mirror.problem:
            raise RequestError(" ".join(mirror.remarks()))
        sweep = mirror.sweep
    if sweep.experiment_id is None:
        raise RequestError(f"MLflow holds no runs of {sweep.name} yet. Send them: python -m runner sync")

    def show(address: str) -> None:
        link = sweep_link(address, sweep)
        print(link, flush=True)
        if not flags.no_browser:
            webbrowser.open(link)

    if is_server(uri):
        show(str(uri))
    elif (port := server.running_port(uri)) and flags.port in (None, port):
        show(server.address(port))
    else:
        port = flags.port or server.next_port(uri)
        print("Starting MLflow. Stop it with Ctrl-C.", flush=True)
        with server.serving(uri, port) as process, suppress(KeyboardInterrupt):
            show(server.address(port))
            process.wait()
            return 1
    return 0
