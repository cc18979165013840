"""`python -m runner ui [SWEEP ...]`: open one sweep in MLflow, or several in one view."""

import argparse
import webbrowser
from collections.abc import Sequence
from contextlib import suppress

from runner.cli.flags import Parser
from runner.common.locks import is_held
from runner.common.text import format_command
from runner.errors import RequestError
from runner.records.outputs import OUTPUTS, SweepFolder, enter_project
from runner.records.result import Sweep
from runner.sweep import recovery
from runner.tracking import server
from runner.tracking.links import common_store
from runner.tracking.locations import DATABASE, is_server, stored_uri, sweep_link

_KEEPING_THE_VIEW = 'To keep the columns after a reload, click "Override saved view" there.'


def main(arguments: Sequence[str]) -> int:
    parser = Parser("ui", "Start MLflow's UI on this machine, and open one sweep or several in it.")
    parser.add_argument("sweeps", nargs="*", metavar="SWEEP", help="a name or folder (default: the latest)")
    parser.add_argument("--port", type=_port, help="the port to serve on (default: a free one)")
    parser.add_argument("--no-browser", action="store_true", help="only print the link")
    flags = parser.parse_intermixed_args(arguments)

    found = [SweepFolder.find(name) for name in flags.sweeps or [None]]
    folders = list({folder.read().name: folder for folder in found}.values())
    if len({folder.path.parent for folder in folders}) == 1:
        enter_project(folders[0])
    uri, sweeps = _gather(folders)

    def show(address: str) -> None:
        link = sweep_link(address, *sweeps)
        print(link, flush=True)
        if not flags.no_browser and link.startswith("http"):
            webbrowser.open(link)

    if is_server(uri):
        if str(uri).startswith("http"):
            print(_KEEPING_THE_VIEW)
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


def _port(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= 65535):
        raise argparse.ArgumentTypeError(f"{text} is not a port. Give a number from 1 to 65535")
    return int(text)


def _gather(folders: Sequence[SweepFolder]) -> tuple[str | None, list[Sweep]]:
    """Have the sweeps in one store, and return its address and the sweeps as that store knows them."""
    sweeps = [folder.read() for folder in folders]
    uri = common_store(sweeps)
    if len(folders) == 1:
        # A server is not asked, so no password is needed.
        uri = uri if is_server(uri) else stored_uri(sweeps[0])
        return uri, [_mirrored(folders[0], uri)]

    from runner.tracking.comparison import save_comparison  # MLflow takes seconds to load.

    def compare_in(uri: str | None) -> tuple[str | None, list[Sweep]]:
        mirrored = [_mirrored(folder, uri) for folder in folders]
        save_comparison(folders, mirrored, uri)
        return uri, mirrored

    if uri:
        try:
            return compare_in(stored_uri(sweeps[0]))
        except RequestError as error:
            print(f"{str(error).rstrip('.')}. So they are compared in {DATABASE}.")
    return compare_in(None)


def _mirrored(folder: SweepFolder, uri: str | None) -> Sweep:
    """Log what a database lacks of the sweep, which may have been moved or copied from another machine."""
    sweep = folder.read()
    is_its_store = bool(uri) or (not sweep.tracking_uri and folder.path.parent == OUTPUTS.resolve())
    # A sweep that is running logs to its own store by itself.
    if not is_server(uri) and not (is_its_store and is_held(folder.marker)):
        mirror = recovery.sync(folder, uri)
        if mirror.problem:
            raise RequestError(" ".join(mirror.remarks()))
        sweep = mirror.sweep
    if sweep.experiment_id is None:
        sync = format_command(["sync", folder.argument])
        raise RequestError(f"MLflow holds no runs of {sweep.name} yet. Send them: {sync}")
    return sweep
