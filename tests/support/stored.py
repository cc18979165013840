"""Sweeps written straight from records, which takes milliseconds where training takes seconds."""

import copy
import functools
import itertools
import math

from runner.analysis.comparison import compare
from runner.analysis.stored import read_sweep
from runner.records.files import write_record
from runner.records.outputs import SweepFolder
from runner.records.profile import Diagnosis, Layer, Operator, Profile
from runner.records.result import Confusion, Environment, Event, Metrics, Result, Sweep
from runner.spec import GROUPS
from tests.support import spec_of

MACHINE = {
    "cpu": "Apple M2",
    "cpu_count": 8,
    "memory_bytes": 16_000_000_000,
    "os": "macOS 15.1 arm64",
    "versions": {"python": "3.12.1", "torch": "2.13.0"},
}
HOSTILE = r"<img src=x>$\oops{$&amp;"
PETS = Confusion(
    classes=["cat", "dog", "eel"], counts=[(0, 0, 8), (0, 1, 2), (1, 1, 5), (2, 0, 1), (2, 2, 4)]
)


@functools.cache
def _defaults():
    return spec_of("model=mlp", "device=cpu").as_config()


def config_of(settings):
    config = copy.deepcopy(_defaults())
    for key, value in settings.items():
        *parents, last = (f"{key}.name" if key in GROUPS else key).split(".")
        functools.reduce(dict.__getitem__, parents, config)[last] = value
    return config


def trial(settings=None, speed=1000.0, *, status="ok", metrics=None, machine=None, **rest):
    """`rest` holds fields of the result, and `events`, `confusion`, `diagnostics`, `profile`."""
    files = {name: rest.pop(name, None) for name in ("events", "confusion", "diagnostics", "profile")}
    config = config_of(settings or {})
    files["config"] = copy.deepcopy(config)
    if status != "unsupported":  # A trial that loads its data fills in the size.
        config["dataset"]["size"] = config["dataset"]["size"] or 32
    device = config["device"].partition(":")[0]
    measured = {"samples_per_second": speed, "peak_memory_bytes": 50_000_000, "val_accuracy": 0.9}
    result = Result(
        status=status,
        config=config,
        environment=Environment(**{**MACHINE, "device": device, "chip": "Apple M2", **(machine or {})}),
        metrics=Metrics(**measured | (metrics or {})),
        **rest,
    )
    return result, files


def scored(scores, settings=None, speed=1000.0, **rest):
    """A trial of a task that has these validation scores and no accuracy. Its `monitor` follows the loss."""
    metrics = {"val_accuracy": None, "val_loss": scores["loss"]}
    rest.setdefault("monitor", {"name": [*scores, "loss"][1], "higher_is_better": False})
    return trial(settings, speed, metrics=metrics, scores={"val": scores}, **rest)


def store(path, trials, /, keys=(), **fields):
    folder = SweepFolder.create(path)
    record = {"arguments": ["model=mlp"], "started": 1e9, "trials": len(trials), "status": "finished"}
    folder.write(Sweep(name=path.name, keys=list(keys), experiment="runner", **record | fields))
    for number, (result, files) in enumerate(trials):
        stored = folder.trial(number)
        stored.write_config(files["config"])
        write_record(stored.result_file, result)
        stored.metrics_file.write_text("".join(f"{e.model_dump_json()}\n" for e in files["events"] or []))
        if files["confusion"]:
            write_record(stored.confusion_file, files["confusion"])
        if files["diagnostics"]:
            write_record(stored.diagnostics_file, files["diagnostics"])
        if files["profile"]:
            stored.profile_dir.mkdir()
            write_record(stored.profile_file, files["profile"])
    return folder


def compared(*folders):
    return compare([read_sweep(folder) for folder in folders])


def training(speeds=(1000,) * 8, batch=50, rate=0.3, memory=80e6):
    """The events of a trial with a half-second window at each of these speeds."""
    events, step = [Event(kind="start", step=0, time=0, values={"total_steps": 0})], 0
    for index, speed in enumerate(speeds, 1):
        steps = max(1, round(speed / batch / 2))
        step, loss = step + steps, 0.05 + 2.3 * math.exp(-rate * index)
        for kind, values in {
            "train": {"loss": loss, "lr": 0.001},
            "window": {"steps": steps, "samples": steps * batch, "seconds": steps * batch / speed},
            "memory": {"peak_bytes": memory, "rss_bytes": 5e8},
            "val": {"loss": loss * 1.1, "accuracy": 1 - loss / 2.6},
        }.items():
            events.append(Event(kind=kind, step=step, time=index / 2, values=values))
    return events


def profile(sentence="Bound by data: loading takes 70% of a step.", advice=("workers=4",), name="fc1"):
    return Profile(
        steps=5,
        phases_ms={"data": 7, "copy": 0.2, "forward": 0.8, "backward": 1.5, "optimizer": 0.5},
        memory_bytes={"weights": 4_000_000, "gradients": 4_000_000, "optimizer_state": 8_000_000},
        layers=[Layer(name=name, kind="Linear", forward_ms=0.6, backward_ms=1.1)],
        operators=[Operator(name="aten::addmm", calls=3, host_ms=0.7, device_ms=None)],
        diagnosis=Diagnosis(bound_by="data", sentence=sentence, advice=list(advice)),
        notes=["The profiler sees only the host."],
    )


def grid(path, axes, repeats=1):
    """A sweep with made-up figures that vary, in which the last of several settings runs out of memory."""
    settings = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    trials = []
    for repeat, (index, setting) in itertools.product(range(repeats), enumerate(settings)):
        batch = setting.get("batch", 64)
        speed = 400 * batch**0.5 * (1 + index / len(settings)) * (1 + 0.03 * math.sin(7 * index + 2 * repeat))
        if 0 < index == len(settings) - 1:
            trials.append(trial(setting, None, status="oom", reason="Out of memory. Try a smaller batch."))
            continue
        memory = int(2e7 + 1e6 * batch + 1e5 * index)
        events = training([speed] * 8, batch, 0.15 + index % 7 / 15, memory)
        metrics = {"peak_memory_bytes": memory, "val_accuracy": 0.8 + index % 7 / 40, "val_loss": 0.3}
        trials.append(trial(setting, speed, metrics=metrics, events=events, confusion=PETS))
    return store(path, trials, axes)
