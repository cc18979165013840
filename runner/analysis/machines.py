"""The machines and software that trials ran on, and where those differ."""

from collections import defaultdict
from collections.abc import Callable

from runner.analysis.comparison import Comparison
from runner.common.text import format_bytes
from runner.records.result import Environment

Facts = dict[str, str]


def hardware(environment: Environment) -> Facts:
    facts = {
        "CPU": environment.cpu,
        "CPU cores": environment.cpu_count,
        "memory": environment.memory_bytes and format_bytes(environment.memory_bytes),
    }
    if environment.device not in (None, "cpu"):
        # Keyed by device type, so that the CPU and GPU of one machine do not count as different hardware.
        memory = environment.device_memory_bytes
        facts[f"{environment.device} chip"] = environment.chip
        facts[f"{environment.device} cores"] = environment.gpu_cores
        facts[f"{environment.device} memory"] = memory and format_bytes(memory)
    return {name: str(value) for name, value in facts.items() if value}


def software(environment: Environment) -> Facts:
    facts = {"OS": environment.os, **environment.versions, "git commit": environment.git_commit}
    return {name: value for name, value in facts.items() if value}


def gather(comparison: Comparison, describe: Callable[[Environment], Facts]) -> dict[str, list[str]]:
    """The values of each fact. If several sweeps are compared, each value names its sweeps."""
    letters: dict[str, dict[str, dict[str, None]]] = defaultdict(lambda: defaultdict(dict))
    for row in comparison.rows:
        for trial in row.trials:
            for name, value in describe(trial.result.environment).items():
                letters[name][value][row.letter] = None
    return {
        name: [f"{value} ({', '.join(where)})" if any(where) else value for value, where in values.items()]
        for name, values in letters.items()
    }


def differences(comparison: Comparison) -> list[str]:
    sentences = []
    for heading, describe in (("The hardware differs", hardware), ("Versions differ", software)):
        facts = gather(comparison, describe).items()
        if differing := [f"{name}: {' against '.join(values)}" for name, values in facts if len(values) > 1]:
            sentences.append(f"{heading}. {'; '.join(differing)}.")
    return sentences
