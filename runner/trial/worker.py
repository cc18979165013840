"""The entry point of child processes: `python -m runner.trial.worker [--fork]`.

With `--fork` this process imports torch once and forks for each fresh process; without, it becomes the only
one. It does not use multiprocessing, which would run the user's script or notebook again in each child.

A message on standard input is a letter and a line of JSON. The answers are lines on standard output.

    I  names what to import before any job.
    N  is a job for a new process. The answers are that process's id and, in the end, its exit code.
    W  is a job for a warm one: after a job that `stays`, a process that is fit for another answers "idle".
"""

import gc
import importlib
import io
import json
import os
import pkgutil
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import IO, Any, NoReturn

from runner.common import own_code, processes, targets
from runner.common.redaction import HidingStream
from runner.errors import RequestError
from runner.records.files import write_record
from runner.records.outputs import TrialFolder
from runner.records.result import Event, Result, Sweep
from runner.spec import Spec

Job = dict[str, Any]

# Most trials would import these along the way. One that is not installed is skipped.
_IMPORTED_LATE = ("zeus_apple_silicon", "PIL.Image:preinit", "torch.utils.serialization")


def main() -> None:
    # Private copies of the pipes, so that nothing a library prints or reads can reach them.
    jobs, answers = os.fdopen(os.dup(0), "rb", buffering=0), os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    forking = "--fork" in sys.argv
    gc.disable()  # Imports make many objects and no garbage.
    if forking:
        _load_trial()
    # Only a child reads its job. So each fork finds the same heap, and its peak memory depends on no other.
    while letter := jobs.read(1):
        if letter == b"I":
            _preload(json.loads(jobs.readline()))
        elif letter == b"N":
            gc.freeze()  # Or the collector would touch, and so copy, every page in every child.
            child = os.fork() if forking else 0
            if child == 0:
                if forking:
                    os.setpgid(0, 0)
                _serve(io.BufferedReader(jobs), answers)
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), file=answers)
        else:
            jobs.readline()  # The process that it was meant for has just died.
    os._exit(0)


def _load_trial() -> None:
    importlib.import_module("runner.trial.trial")
    for record in (Spec, Result, Event, Sweep):
        record.model_rebuild()  # Each child would otherwise build these validators on first use.


def _preload(names: Iterable[str]) -> None:
    """A name is that of a module, or `module:function` for a function that imports."""
    _load_trial()
    for name in (*_IMPORTED_LATE, *names):
        with suppress(Exception):  # The job that needs the module will say what is wrong with it.
            found = pkgutil.resolve_name(name)
            if ":" in name:
                found()


def _serve(jobs: IO[bytes], answers: IO[str]) -> NoReturn:
    code, further = 1, SimpleQueue[Job]()
    try:
        gc.enable()
        job = json.loads(jobs.readline())
        print(os.getpid(), file=answers)
        if not job["stays"]:
            answers.close()
        threading.Thread(target=_listen, args=[jobs, further], daemon=True).start()
        os.environ[targets.IN_TRIAL] = "1"
        # SIGINT then kills the trial, which `resume` runs again. A KeyboardInterrupt would make it an error.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        targets.search_own_folder(job["path"])
        while _do(job) and job["stays"]:
            print("idle", file=answers)
            job = further.get()
        code = 0
    except SystemExit as error:
        code = error.code if isinstance(error.code, int) else 1
        traceback.print_exc()
    except BaseException:
        traceback.print_exc()
    finally:
        # This skips torch's slow teardown. The parent ends whatever this process started.
        os._exit(code)


def _listen(jobs: IO[bytes], further: SimpleQueue[Job]) -> None:
    for line in jobs:
        further.put(json.loads(line.removeprefix(b"W")))
    processes.kill_family(os.getpid())  # The parent is gone.


def _do(job: Job) -> bool | None:
    """True if this process is fit for another job."""
    log = os.open(job["log"], os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)
    os.environ.update(job["environment"])
    sys.stdout, sys.stderr = HidingStream(1), HidingStream(2)
    return _FUNCTIONS[job["function"]](*job["arguments"])


def train(path: str, config: dict[str, Any]) -> None:
    from runner.trial.trial import Trial  # torch must load after the job's variables are set.

    # The settings come with the job, because config.yaml has their passwords hidden.
    spec, folder = Spec.model_validate(config), TrialFolder(Path(path))
    if spec.processes > 1 and spec.computes_in_torch:
        from runner.trial.torchrun import train_together

        train_together(spec, folder)
    else:
        Trial(spec, folder).run()


def train_and_stay(path: str, config: dict[str, Any], twin: str | None) -> bool:
    from runner.trial.warm import PROCESS

    result = Result.model_validate_json(twin) if twin else None
    return PROCESS.train(Spec.model_validate(config), TrialFolder(Path(path)), result)


def train_side_by_side(*trials: tuple[str, dict[str, Any]]) -> bool:
    from runner.trial.warm import PROCESS

    return PROCESS.train_side_by_side(
        [(Spec.model_validate(config), TrialFolder(Path(path))) for path, config in trials]
    )


def survey_tensorflow(answer_file: str, config: dict[str, Any]) -> None:
    from runner.backends.keras.survey import survey

    write_record(Path(answer_file), survey(Spec.model_validate(config).keras))


def survey_mlx(answer_file: str) -> None:
    from runner.backends.mlx.survey import survey

    write_record(Path(answer_file), survey())


def find_missing_devices(answer_file: str, *names: str) -> bool:
    from runner.devices import why_missing

    reasons = {name: why_missing(name) for name in names}
    Path(answer_file).write_text(json.dumps({name: reason for name, reason in reasons.items() if reason}))
    return True


def check_signatures(answer_file: str, *configs: dict[str, Any]) -> bool:
    from runner.trial.signatures import first_mistake

    Path(answer_file).write_text(first_mistake(map(Spec.model_validate, configs)), encoding="utf-8")
    return True


def tokenize(answer_file: str, config: dict[str, Any]) -> None:
    from runner.data.sources.cache import Cache
    from runner.data.sources.texts.jsonl import read_jsonl

    spec, mistake = Spec.model_validate(config), ""
    assert spec.model.hf
    try:
        read_jsonl(spec.dataset, spec.model.hf, Cache(spec.data_dir))
    except RequestError as error:
        mistake = str(error)
    Path(answer_file).write_text(mistake, encoding="utf-8", errors="replace")


def survey_device(answer_file: str, config: dict[str, Any], timed: bool) -> None:
    from runner.tools.doctor import probes

    write_record(Path(answer_file), probes.survey_device(Spec.model_validate(config), timed))


def check_step(answer_file: str, config: dict[str, Any], list_operators: bool) -> None:
    from runner.tools.doctor import probes

    write_record(Path(answer_file), probes.check_step(Spec.model_validate(config), list_operators))


def export(answer_file: str, config: dict[str, Any], weights: str | None, program: str) -> None:
    from runner.tools.export.job import export_program

    write_record(Path(answer_file), export_program(Spec.model_validate(config), weights, Path(program)))


def use_trial(answer_file: str, job: str, trial: dict[str, Any], options: dict[str, Any]) -> None:
    """`job` names the function behind `predict`, `evaluate` or `export --format`."""
    from runner.inference.jobs import answer

    answer(Path(answer_file), job, trial, options)


_FUNCTIONS: dict[str, Callable[..., bool | None]] = {
    function.__name__: function
    for function in (
        *(train, train_and_stay, train_side_by_side, find_missing_devices, survey_device, check_step, export),
        *(survey_tensorflow, survey_mlx, check_signatures, use_trial, tokenize),
    )
}

if __name__ == "__main__":
    main()
elif __name__ == "__mp_main__":  # A loader's worker that was spawned, as on macOS.
    own_code.install()
