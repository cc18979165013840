"""The entry point of child processes: `python -m runner.trial.worker [--fork]`.

A job is a line of JSON on standard input. The answers, a line each on standard output, are the id of the
process that does the job, and its exit code. With `--fork` this process imports torch once and forks for
each job; without, it does one job itself. It does not use multiprocessing, which would run the user's
script or notebook again in each child.
"""

import gc
import importlib
import json
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from runner.common import own_code, processes, targets
from runner.common.redaction import HidingStream
from runner.errors import RequestError
from runner.records.files import write_record
from runner.records.outputs import TrialFolder
from runner.spec import Spec

_PRELOADED = ("runner.trial.trial", "torchvision.models", "runner.backends.torch.backend")


def main() -> None:
    # Private copies of the pipes, so that nothing a library prints or reads can reach them.
    jobs, answers = os.fdopen(os.dup(0), "rb", buffering=0), os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    forking = "--fork" in sys.argv
    if forking:
        for module in _PRELOADED:
            importlib.import_module(module)
        importlib.import_module("runner.devices.torch_private").import_compiler()
        gc.freeze()  # Or the collector would touch, and so copy, every page in every child.
    while line := jobs.readline():
        child = os.fork() if forking else 0
        if child == 0:
            if forking:
                os.setpgid(0, 0)
            print(os.getpid(), file=answers)
            answers.close()
            threading.Thread(target=_die_with_parent, args=[jobs.fileno()], daemon=True).start()
            _do(json.loads(line))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), file=answers)
    os._exit(0)


def _die_with_parent(jobs: int) -> None:
    # No other job comes while this one runs, so the read returns only when the parent's end closes.
    if not os.read(jobs, 1):
        processes.kill_family(os.getpid())


def _do(job: dict[str, Any]) -> NoReturn:
    code = 1
    try:
        log = os.open(job["log"], os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.environ.update(job["environment"])
        os.environ[targets.IN_TRIAL] = "1"
        # SIGINT then kills the trial, which `resume` runs again. A KeyboardInterrupt would make it an error.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        sys.stdout, sys.stderr = HidingStream(1), HidingStream(2)
        targets.search_own_folder(job.get("path", ()))
        _FUNCTIONS[job["function"]](*job["arguments"])
        code = 0
    except SystemExit as error:
        code = error.code if isinstance(error.code, int) else 1
        traceback.print_exc()
    except BaseException:
        traceback.print_exc()
    finally:
        # This skips torch's slow teardown. The parent ends whatever this process started.
        os._exit(code)


def train(path: str, config: dict[str, Any]) -> None:
    from runner.trial.trial import Trial  # torch must load after the job's variables are set.

    # The settings come with the job, because config.yaml has their passwords hidden.
    spec, folder = Spec.model_validate(config), TrialFolder(Path(path))
    if spec.processes > 1 and spec.trains_torch_module:
        from runner.trial.torchrun import train_together

        train_together(spec, folder)
    else:
        Trial(spec, folder).run()


def survey_tensorflow(answer_file: str, config: dict[str, Any]) -> None:
    from runner.backends.keras.survey import survey

    write_record(Path(answer_file), survey(Spec.model_validate(config).keras))


def find_missing_devices(answer_file: str, *names: str) -> None:
    from runner.devices import why_missing

    reasons = {name: why_missing(name) for name in names}
    Path(answer_file).write_text(json.dumps({name: reason for name, reason in reasons.items() if reason}))


def check_signatures(answer_file: str, *configs: dict[str, Any]) -> None:
    from runner.trial.signatures import first_mistake

    Path(answer_file).write_text(first_mistake(map(Spec.model_validate, configs)), encoding="utf-8")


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


_FUNCTIONS: dict[str, Callable[..., None]] = {
    function.__name__: function
    for function in (
        *(train, find_missing_devices, survey_device, check_step, export),
        *(survey_tensorflow, check_signatures, use_trial, tokenize),
    )
}

if __name__ == "__main__":
    main()
elif __name__ == "__mp_main__":  # A loader's worker that was spawned, as on macOS.
    own_code.install()
