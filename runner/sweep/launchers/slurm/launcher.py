"""Submitting trials to Slurm, and waiting until each has a result.

This calls submitit directly. Hydra's Slurm launcher, which is built on it, blocks until every job has
returned and keeps the job ids to itself, so `resume` could not take its jobs over.
"""

import io
import itertools
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import redirect_stderr
from typing import NoReturn

from runner.common.text import format_command
from runner.config.plan import PlannedTrial
from runner.errors import RequestError
from runner.spec import Spec
from runner.spec.slurm import SlurmSpec
from runner.sweep.conclusion import conclude, is_unfinished
from runner.sweep.launchers.slurm import job, queue, request
from runner.sweep.launchers.slurm.queue import QueuedJob
from runner.sweep.trial_runner import TrialRunner

# Slurm's default MaxArraySize allows this many.
_MAX_ARRAY_SIZE = 1000
# How sbatch words a refusal for MaxArraySize, for MaxSubmitJobs and for MaxJobCount.
_TOO_MANY_JOBS = re.compile(r"job array|submit limit|SubmitJob|temporarily", re.IGNORECASE)
_CHECK_FILES_SECONDS = 1.0
# The controller serves the whole cluster, so the queue is polled less and less often.
_FIRST_POLL_SECONDS, _MAX_POLL_SECONDS = 3.0, 30.0


class SlurmLauncher:
    def __init__(self, settings: SlurmSpec, trial_runner: TrialRunner, warn: Callable[[str], None]) -> None:
        self._settings, self._folder, self._follow = settings, trial_runner.folder, trial_runner.follow
        self._warn, self._warned = warn, set[str]()
        # Both shrink when Slurm refuses that many jobs.
        self._array_size, self._max_awaited = _MAX_ARRAY_SIZE, settings.at_once or _MAX_ARRAY_SIZE
        self._unsent: dict[int, Spec] = {}
        # The job id of each submitted trial that has no result yet.
        self._awaited: dict[int, str] = {}
        # The results of earlier attempts, which are put back if the new job never starts.
        self._old_results: dict[int, bytes] = {}

    def launch(self, trials: Sequence[PlannedTrial]) -> None:
        before = queue.queued(self._folder)
        self._take_over(trials, before)
        self._submit_what_fits(before)
        seconds = _FIRST_POLL_SECONDS
        while self._wait_for_results(seconds):
            seconds = min(1.2 * seconds, _MAX_POLL_SECONDS)
            try:
                now = queue.queued(self._folder)
            except queue.QueueError:
                self._warn_once("Slurm's queue does not answer. The jobs go on, and so does this command.")
                continue
            self._check_jobs(before, now)
            before = self._submit_what_fits(now)

    def _take_over(self, trials: Sequence[PlannedTrial], jobs: dict[int, QueuedJob]) -> None:
        """A trial that an earlier command left in the queue is awaited, not submitted again."""
        if stuck := [t.number for t in trials if t.number in jobs and jobs[t.number].can_never_start]:
            queue.cancel([jobs.pop(number) for number in stuck])  # `resume` may bring settings that can.
        for number, spec, _ in trials:
            trial = self._folder.trial(number)
            if number in jobs and not trial.result_file.exists():
                self._awaited[number] = jobs[number].id
            elif is_unfinished(trial):
                self._unsent[number] = spec
        self._follow(*(trial.number for trial in trials if trial.number not in self._unsent))

    def _submit_what_fits(self, jobs: dict[int, QueuedJob]) -> dict[int, QueuedJob]:
        """Submit arrays while there is room, and add them to `jobs`, the sweep's jobs in the queue."""
        while (room := self._max_awaited - len(self._awaited)) > 0:
            # Slurm holds a single array to `at_once` by itself, but not several together.
            size = min(self._array_size, room) if self._awaited else self._array_size
            # A trial whose last job is still completing has to wait for it.
            numbers = list(itertools.islice((number for number in self._unsent if number not in jobs), size))
            if not numbers:
                return jobs
            if (refusal := self._submit(numbers, jobs)) is None:
                jobs |= {
                    number: QueuedJob(self._awaited[number], "PENDING", "", "None") for number in numbers
                }
            elif not _TOO_MANY_JOBS.search(refusal) or (len(numbers) == 1 and not jobs):
                self._refuse(f"Slurm refused the jobs: {refusal}.")
            elif len(numbers) > 1:
                self._array_size = len(numbers) // 2
            else:  # The user may have no more jobs, and those that are still completing count too.
                self._max_awaited = min(self._max_awaited, len(jobs))
                break
        if self._unsent:
            self._warn_once(
                "Some trials are submitted only as others end. If this command stops, use `resume`."
            )
        return jobs

    def _submit(self, numbers: list[int], jobs: Mapping[int, QueuedJob]) -> str | None:
        """Submit one array. If sbatch refuses it, return what it said."""
        import submitit
        from submitit.core.utils import FailedJobError

        parameters = request.sbatch_parameters(self._settings, [self._unsent[number] for number in numbers])
        parameters["job_name"] = queue.register_array(self._folder, numbers, jobs)
        executor = submitit.SlurmExecutor(queue.log_folder(self._folder))
        executor.update_parameters(**parameters)
        trials = [self._folder.trial(number) for number in numbers]
        for trial in trials:
            trial.write_config(self._unsent[trial.number].as_config())
            if trial.result_file.exists():
                self._old_results[trial.number] = trial.result_file.read_bytes()
                trial.result_file.unlink()
        try:
            # submitit prints sbatch's message, which its error holds too.
            with request.hiding_overrides(parameters), redirect_stderr(io.StringIO()):
                submitted = executor.map_array(job.run, [str(trial.path) for trial in trials])
        except FailedJobError as error:
            self._restore_results(numbers)
            return " ".join(str(error).replace("sbatch: error:", "").split()).rstrip(".")
        for number, each in zip(numbers, submitted, strict=True):
            self._awaited[number] = each.job_id
            del self._unsent[number]
        self._follow(*numbers)
        return None

    def _wait_for_results(self, seconds: float) -> bool:
        """Wait until all trials have results, or for `seconds`. Return whether any trial is left."""
        deadline = time.monotonic() + seconds
        while True:
            for number in [n for n in self._awaited if self._folder.trial(n).result_file.exists()]:
                del self._awaited[number]
            if not (self._awaited or self._unsent):
                return False
            if time.monotonic() >= deadline:
                return True
            time.sleep(_CHECK_FILES_SECONDS)

    def _check_jobs(self, before: Mapping[int, QueuedJob], now: Mapping[int, QueuedJob]) -> None:
        """Act on what two polls in a row agree on. A shared disk can lag, and a reason can be passing."""
        stuck = {}
        for number, job_id in self._awaited.items():
            if number not in before and number not in now:
                trial = self._folder.trial(number)
                # Listing the folder refreshes NFS's cache, which looking up one file does not.
                if trial.result_file not in trial.path.iterdir():
                    conclude(trial, trial.read_config(), job.ending(trial, job_id))
            elif (queued := now.get(number)) and queued == before.get(number):
                if queued.can_never_start:
                    stuck[number] = queued
                elif queued.is_delayed:
                    self._warn_once(f"Slurm keeps jobs waiting, and gives the reason {queued.reason}.")
        if stuck:
            queue.cancel(stuck.values())
            self._restore_results(stuck)
            reasons = ", ".join(sorted({queued.reason for queued in stuck.values()}))
            hint = " They ask for more time or resources than the partition allows."
            cause = f"Slurm can never start the jobs ({reasons}), so they were cancelled."
            self._refuse(cause + hint if "Partition" in reasons else cause)

    def _restore_results(self, numbers: Iterable[int]) -> None:
        for number in self._old_results.keys() & numbers:
            self._folder.trial(number).result_file.write_bytes(self._old_results.pop(number))

    def _refuse(self, cause: str) -> NoReturn:
        resume = format_command(["resume", self._folder.argument])
        raise RequestError(f"{cause} Correct slurm.*, in a new sweep or after: {resume}")

    def _warn_once(self, sentence: str) -> None:
        if sentence not in self._warned:
            self._warned.add(sentence)
            self._warn(sentence)
