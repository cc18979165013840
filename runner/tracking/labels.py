"""How a run is told apart in MLflow's table and charts: its name, its group and its colour."""

import cmath
import colorsys
import re
import zlib
from collections.abc import Iterable, Sequence

from runner.records.result import Sweep
from runner.tracking.progress import TrackedTrial

# It comes first in a name, because a narrow column cuts off the end.
MARK = "\N{WARNING SIGN} "
# Steps of this share of a circle never return to a hue, and keep neighbours far apart.
_GOLDEN_ANGLE = 0.381966
# Each is visible on MLflow's light and dark backgrounds. Trials with close hues differ in brightness.
_BRIGHTNESSES = (0.42, 0.68, 0.55)
_SATURATION = 0.27


def run_name(trial: TrackedTrial) -> str:
    """Such as `batch=64`, `batch=64 fold=2` or, for a repeat, `batch=64 #5` with the trial's number."""
    fold = "" if trial.fold is None else f" fold={trial.fold}"
    repeat = f" #{trial.number}" * trial.is_repeated
    return f"{MARK * (trial.outcome not in ('ok', 'running'))}{trial.setting}{fold}{repeat}"


def is_our_name(name: str, trial: TrackedTrial) -> bool:
    """False once the user has renamed the run."""
    setting = re.sub(r" fold=\d+( #\d+)?$| #\d+$", "", name.removeprefix(MARK))
    # Versions may spell a value differently, so only the keys count.
    keys, now = (re.sub(r"=\S*", "=", text) for text in (setting, trial.setting))
    # Before `extend` added a key, the name had fewer, or was the model's if nothing was swept.
    is_earlier = (keys.endswith("=") and now.startswith(keys)) or setting == trial.config["model"]["name"]
    return keys == now or (bool(trial.sweep.extensions) and is_earlier)


def group_name(trial: TrackedTrial, same_setting: Iterable[TrackedTrial]) -> str:
    """The group in which MLflow averages the trial. As in the terminal, a mean is of the `ok` trials."""
    if trial.result and trial.result.status != "ok":
        return f"{MARK}{trial.setting} ({trial.outcome})"
    outcomes = {other.outcome for other in same_setting if other.result and other.result.status == "ok"}
    # One fold at chance still counts in the mean, which would otherwise flatter the setting.
    if "failed check" in outcomes:
        return f"{MARK}{trial.setting} (failed check)"
    if trial.outcome == "busy machine" and trial.fold is None:
        return f"{MARK}{trial.setting} (busy machine)"
    return f"{MARK}{trial.setting} (learned nothing)" if outcomes == {"learned nothing"} else trial.setting


def colour(sweep: Sweep, number: int) -> str:
    """Each sweep starts at a hue of its own, so that trial 0 of two sweeps does not look alike."""
    turns = zlib.crc32(sweep.name.encode()) / 2**32 + number * _GOLDEN_ANGLE
    hue = cmath.rect(_SATURATION, turns * cmath.tau)
    # In YIQ, unlike HSL, a blue and a yellow of one brightness look equally bright.
    parts = colorsys.yiq_to_rgb(_BRIGHTNESSES[number % 3], hue.real, hue.imag)
    return "#" + "".join(f"{round(255 * part):02x}" for part in parts)


def short_names(sweeps: Sequence[Sweep], trials: Sequence[TrackedTrial]) -> dict[str, str]:
    """What tells compared sweeps apart in a narrow column: the given name or the id's end, and the chip."""
    names = {sweep.name: sweep.label or sweep.name.rpartition("_")[2] for sweep in sweeps}
    if len(set(names.values())) < len(names):
        names = {name: name for name in names}
    chips = {trial.sweep.name: trial.chip for trial in trials if trial.chip}
    if len(set(chips.values())) > 1:
        names |= {name: f"{names[name]}, {chip}" for name, chip in chips.items()}
    return names


def are_grouped(trials: Iterable[TrackedTrial]) -> bool:
    """Whether the table shows means."""
    return any(trial.is_repeated or trial.fold is not None for trial in trials)
