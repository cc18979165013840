"""Stored sweeps that show what can go wrong in MLflow's table and charts."""

from runner.records.result import Best, Event, Monitor
from tests.support import stored

GPU = {"device": "cuda", "chip": "NVIDIA H100 80GB HBM3", "cpu": "AMD EPYC 9654", "os": "Linux x86_64"}


def ran(settings, speed, number, rate=0.3, losses=(), **fields):
    """A trial that started `number` seconds into its sweep, and ended with these further losses."""
    events = stored.training([speed] * 8, rate=rate)
    last = events[-1]
    events += [
        Event(kind="train", step=last.step + n, time=last.time, values={"loss": loss})
        for n, loss in enumerate(losses, 1)
    ]
    for event in events:
        event.time += 1e9 + number
    return stored.trial(settings, speed, events=events, **fields)


def store(path, trials, keys, **fields):
    record = {name: fields.pop(name) for name in ("experiment",) if name in fields}
    folder = stored.store(path, trials, keys, **fields)
    folder.write(folder.read().model_copy(update=record))
    folder.report_file.write_text("<h1>The report</h1>")
    return folder


def rates(path, **fields):
    """Twelve trials. The fastest diverged, and the next learned nothing."""
    settings = [{"lr": lr, "batch": batch} for lr in (0.1, 0.01) for batch in (16, 32, 64, 128, 256)]
    trials = [ran(setting, 1000 + 100 * n, n, 0.1 + n / 10) for n, setting in enumerate(settings)]
    trials.append(ran({"lr": 1e-8, "batch": 256}, 5000, 10, 0, learned=False, metrics={"val_accuracy": 0.1}))
    trials.append(ran({"lr": 1e9, "batch": 256}, 9000, 11, losses=[1e9, 1.5e26], status="diverged"))
    return store(path, trials, ["lr", "batch"], **fields)


def repeats(path, **fields):
    """A regression on a GPU, three times for each of two batches. One process ran out of memory."""
    trials = []
    for number, (batch, speed) in enumerate([(8, 100), (16, 400), (8, 200), (16, 500), (8, 600), (16, 9000)]):
        scores = {"val": {"loss": 0.3, "rmse": 50.0 + number}}
        result = {
            "status": "oom" if speed == 9000 else "ok",
            "metrics": {"val_accuracy": None},
            "scores": scores,
            "best": Best(steps=3, scores=scores),
            "monitor": Monitor(name="rmse", higher_is_better=False),
        }
        settings = {"batch": batch, "repeats": 3, "device": "cuda"}
        trials.append(ran(settings, speed, 20 + number, machine=GPU, **result))
    return store(path, trials, ["batch"], **fields)
