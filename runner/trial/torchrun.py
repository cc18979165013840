"""A trial's process, when the trial has several: it runs torchrun, or joins the one that the user ran."""

import os
import signal
import sys
from contextlib import suppress

import psutil
import torch
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from runner.errors import STOP_SIGNAL
from runner.records.files import read_record, write_record
from runner.records.outputs import TrialFolder
from runner.records.result import Result
from runner.spec import Spec
from runner.spec.torchrun import world_size
from runner.trial import rank


def train_together(spec: Spec, folder: TrialFolder) -> None:
    if world_size():
        rank.lead(spec, folder)
        return
    os.environ[rank.JOB] = rank.describe(spec, folder)
    threads = max(1, torch.get_num_threads() // (spec.processes * spec.parallel))
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    signal.signal(STOP_SIGNAL, _pass_on)
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={spec.processes}", "--no-python"]
    try:
        torchrun.main([*options, sys.executable, "-P", "-u", "-m", rank.__name__])
    except ChildFailedError as error:
        _record_death(spec, folder, {number: failure.exitcode for number, failure in error.failures.items()})
    except SignalException as error:
        # torchrun has ended its processes. Dying of the same signal makes the trial `killed`, not an error.
        signal.signal(error.sigval, signal.SIG_DFL)
        signal.raise_signal(error.sigval)


def _pass_on(number: int, frame: object) -> None:
    for process in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def _record_death(spec: Spec, folder: TrialFolder, codes: dict[int, int]) -> None:
    """Name the process that died, unless the leader has already recorded a cause."""
    result = read_record(folder.draft_file, Result) or Result(status="killed", config=spec.as_config())
    if result.status != "killed" or -STOP_SIGNAL in codes.values():
        return
    # The others are then ended by torchrun's SIGTERM, or exit as they lose contact.
    first = min(codes, key=lambda number: (codes[number] == -signal.SIGTERM, codes[number] > 0))
    if (code := codes[first]) < 0:
        result.reason = f"Process {first} was killed by signal {-code} ({signal.strsignal(-code)})."
    elif not result.reason:
        result.status, result.reason = "error", f"Process {first} exited with code {code}. See trial.log."
    write_record(folder.draft_file, result)
