"""The file that `doctor --report` writes, to be sent to someone else."""

from typing import Literal

from runner.records.checkup import MlxSurvey, StepCheck, Survey
from runner.records.result import Record, Result, Sweep


class MachineReport(Record):
    format: Literal[1] = 1
    # The devices that work or fail, and why each of the others is missing.
    devices: dict[str, Survey]
    missing_devices: dict[str, str]
    mlx: MlxSurvey | None = None
    # One step of each setting of the standard sweep, against the CPU.
    steps: dict[str, StepCheck]
    sweep: Sweep
    results: list[Result]

    @property
    def failed_checks(self) -> list[str]:
        return [
            *(f"{name} failed. {survey.problem}" for name, survey in self.devices.items() if survey.problem),
            *(f"With {name}: {check.verdict}" for name, check in self.steps.items() if not check.passed),
        ]
