"""One of a trial's processes under torchrun: `python -m runner.trial.rank`.

Rank 0, the leader, is given the trial and writes its files. The other ranks read the trial from torchrun's
store, and report there if they fail.
"""

import json
import os
import signal
import sys
import tempfile
import threading
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import NoReturn

from torch import distributed
from torch.distributed import PrefixStore, Store
from torch.distributed.rendezvous import rendezvous

from runner.common import own_code, targets
from runner.common.redaction import HidingStream
from runner.distributed.gloo_group import GlooGroup
from runner.records.files import write_record
from runner.records.outputs import TrialFolder
from runner.spec import Spec
from runner.trial.trial import Trial

# The environment variable that passes the trial to the leader, when runner started torchrun.
JOB = "RUNNER_JOB"

_POLL_SECONDS = 0.2
# The leader has this long to record a failure that it shares, such as divergence, as its own.
_OWN_FAILURE_SECONDS = 2
_RECORDING_TIMEOUT = timedelta(seconds=10)


def describe(spec: Spec, folder: TrialFolder) -> str:
    job = {"config": spec.as_config(), "folder": str(folder.path), "path": sys.path}
    return json.dumps(job | {"code": os.environ.get(own_code.IMPORT_FROM, "")})


def lead(spec: Spec, folder: TrialFolder) -> bool:
    """Run the trial as rank 0. Returns whether it ended as `ok`."""
    store = _connect()
    store.set("job", describe(spec, folder))
    trial, ended = Trial(spec, folder, GlooGroup(spec, store, 0)), threading.Event()
    threading.Thread(target=_watch_other_ranks, args=[store, trial, ended], daemon=True).start()
    result = trial.run()
    ended.set()
    with suppress(distributed.DistError):
        store.set("recorded", "")
    return result.status == "ok"


def _watch_other_ranks(store: Store, trial: Trial, ended: threading.Event) -> None:
    """Record another rank's failure and exit. It runs in a thread, since training then waits for ever."""
    with suppress(distributed.DistError):
        while not store.check(["failure"]):
            time.sleep(_POLL_SECONDS)
        if not ended.wait(_OWN_FAILURE_SECONDS):
            trial.result.status, trial.result.reason = json.loads(store.get("failure"))
            write_record(trial.folder.draft_file, trial.result)
            store.set("recorded", "")
            os._exit(1)


def _follow(rank: int) -> bool:
    """Run the trial as another rank. Returns whether the leader has recorded how it ended."""
    store = _connect()
    job = json.loads(store.get("job"))
    os.environ[own_code.IMPORT_FROM] = job["code"]
    targets.search_own_folder(job["path"])
    spec = Spec.model_validate(job["config"])
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, Path(job["folder"]).name)).mkdir()
        result = Trial(spec, TrialFolder(path), GlooGroup(spec, store, rank)).run()
    if result.status == "ok":
        return True
    with suppress(distributed.DistError):
        if result.status != "killed":
            store.set("failure", json.dumps([result.status, f"In process {rank}: {result.reason}"]))
        store.wait(["recorded"], _RECORDING_TIMEOUT)  # Or torchrun would end the leader too soon.
        return True
    return False


def _connect() -> Store:
    store, _, _ = next(rendezvous("env://"))
    return PrefixStore(f"runner-{os.environ['TORCHELASTIC_RESTART_COUNT']}", store)


def _die_with(parent: int) -> NoReturn:
    # torchrun puts each process in a session of its own, where its own death would not reach it.
    while os.getppid() == parent:
        time.sleep(_POLL_SECONDS)
    os._exit(1)


def main() -> NoReturn:
    threading.Thread(target=_die_with, args=[os.getppid()], daemon=True).start()
    os.environ[targets.IN_TRIAL] = "1"
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # As in worker.py, so that the trial ends as `killed`.
    sys.stdout, sys.stderr = HidingStream(1), HidingStream(2)
    if rank := int(os.environ["RANK"]):
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # It would repeat what the leader prints.
        os._exit(not _follow(rank))
    job = json.loads(os.environ[JOB])
    targets.search_own_folder(job["path"])
    os._exit(not lead(Spec.model_validate(job["config"]), TrialFolder(Path(job["folder"]))))


if __name__ == "__main__":
    main()
elif __name__ == "__mp_main__":  # A loader's worker that was spawned, as on macOS.
    own_code.install()
