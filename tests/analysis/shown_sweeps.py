"""The sweeps whose reports are tested, each made from records. `SWEEPS[name](path)` gives a comparison."""

import base64
import io
import math
import random

from PIL import Image, ImageDraw

from runner.analysis.comparison import compare
from runner.analysis.stored import StoredSweep, Trial, curves
from runner.records.diagnostics import Diagnostics, Mistake, RankingCurves, Scatter
from runner.records.outputs import SweepFolder
from runner.records.result import Applied, Best, Confusion, Event, Monitor, SearchRecord, Sweep, flatten
from tests.support import ROOT
from tests.support.stored import HOSTILE, PETS, compared, grid, profile, scored, store, training, trial

# Plotly would read these as a link, a line break, a value and a formula.
LABEL = '<a href="x">a</a><br>%{x}$x$'
SCRIPT = "</script><script>alert(1)</script><!--"
H100 = {"chip": "NVIDIA H100", "device_memory_bytes": 80 * 10**9, "cpu": "AMD EPYC", "os": "Linux"}
RMSE = Monitor(name="rmse", higher_is_better=False)


def in_memory(path, trials, keys, **fields):
    """Like `store` and then `compared`, without the seconds that hundreds of YAML files take."""
    folder = SweepFolder(path)
    record = {"arguments": [], "started": 1e9, "trials": len(trials), "status": "finished"} | fields
    read = [
        Trial(folder.trial(number), result, flatten(result.config), curves(files["events"] or []))
        for number, (result, files) in enumerate(trials)
    ]
    return compare([StoredSweep(folder, Sweep(name="s", keys=keys, experiment="runner", **record), read, [])])


def losses(*values):
    return [
        Event(kind=kind, step=10 * n, time=n, values={"loss": loss})
        for n, loss in enumerate(values, 1)
        for kind in ("train", "val")
    ]


def png(colour, box=None):
    image, file = Image.new("RGBA", (64, 48), None if box else colour), io.BytesIO()
    if box:
        ImageDraw.Draw(image).ellipse(box, fill=colour)
    image.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def mixed(path):
    """Speeds whose order as text is not their order as numbers. The fastest two must not lead."""

    def learner(lr, speed, accuracy, memory, *curve, learned=True):
        metrics = {"val_accuracy": accuracy, "val_loss": curve[-1], "peak_memory_bytes": memory}
        return trial({"lr": lr}, speed, metrics=metrics, learned=learned, events=losses(*curve))

    trials = [
        learner(1e-8, 50_000, 0.1, 10**6, 2.3, 2.3, 2.3, learned=False),
        learner(0.001, 900, 0.8, 2 * 10**9, 2.3, 1.5, 0.9),
        learner(0.01, 12_000, 0.95, 30 * 10**6, 2.3, 0.8, 0.2),
        learner(0.1, 3_000, 0.9, 400 * 10**6, 2.3, 1.0, 0.4),
        learner(1e3, 700, 0.1, 10**6, 2.3, 1e12, 1e20, learned=False),
        trial({"lr": 1e9}, 99_000, status="diverged", reason="It ran away.", events=losses(2.3, 1e9, 1.5e26)),
    ]
    return compared(store(path, trials, ["lr"]))


def interrupted(path):
    stopped = trial({"batch": 16}, status="interrupted", reason="It was interrupted.", events=training())
    trials = [trial({"batch": 8}, events=training()), stopped]
    return compared(store(path, trials, ["batch"], trials=4, status="interrupted", wall_seconds=9.0))


def on_a_gpu(path):
    trials = []
    for precision, gain in (("fp32", 1), ("bf16", 2)):
        for batch in (64, 256, 1024):
            speed, memory = 900 * gain * batch**0.5, 4 * 10**6 * batch // gain
            metrics = {
                "peak_memory_bytes": memory,
                "flops_per_second": 3e9 * speed,
                "joules_per_sample": 0.01,
            }
            settings = {"device": "cuda", "precision": precision, "batch": batch}
            events = training([speed] * 8, batch, 0.2 * gain, memory)
            trials.append(trial(settings, speed, metrics=metrics, machine=H100, events=events))
    return store(path, trials, ["precision", "batch"])


def regression(path):
    """Three folds for each of two settings. The best weights are not the last."""
    noise = random.Random(0)
    true = [noise.uniform(100, 500) for _ in range(200)]
    diagnostics = Diagnostics(
        scatters=[Scatter(name="price", true=true, predicted=[t + noise.gauss(0, 20) for t in true])],
        mistakes=[Mistake(input="17", true="410", predicted="338.5", detail="off by 71.5")],
    )
    trials = []
    for lr, level in ((0.01, 30), (0.1, 20)):
        for fold in range(3):
            curve = [level + fold + extra for extra in (40, 10, -2, 0)]
            events = [
                Event(kind="val", step=10 * n, time=n, values={"loss": rmse / 100, "rmse": rmse})
                for n, rmse in enumerate(curve, 1)
            ]
            settings = {"lr": lr, "folds": 3, "dataset.fold": fold}
            result, files = scored({"loss": 0.3}, settings, events=events, diagnostics=diagnostics)
            result.task, result.monitor = "regression", RMSE
            result.applied = Applied(task_reason="price holds numbers")
            result.scores = {
                "val": {"loss": 0.3, "rmse": curve[-1], "r2": 0.9},
                "test": {"loss": 0.4, "rmse": level + 5.0, "r2": 0.8},
            }
            result.best = Best(steps=30, scores={"val": {"loss": 0.25, "rmse": curve[2], "r2": 0.91}})
            trials.append((result, files))
    return store(path, trials, ["lr"])


def ranking(name, power=4):
    steps = [n / 20 for n in range(21)]
    roc, precision_recall = [(x**power, x) for x in steps], [(x, 1 - x**power / 2) for x in steps]
    return RankingCurves(
        name=name, roc=roc, precision_recall=precision_recall, auroc=0.8, average_precision=0.9
    )


def classifier():
    mistake = Mistake(input="pets/7.png", true="cat", predicted="dog", detail="97% sure", image=png("tan"))
    found = Diagnostics(curves=[ranking(n, p) for p, n in enumerate(PETS.classes, 3)], mistakes=[mistake] * 8)
    files = {"events": training(), "confusion": PETS, "profile": profile(), "diagnostics": found}
    return trial(task="classification", **files)


def segmenter():
    masks = {"true_mask": png("#ff0000", (8, 8, 40, 40)), "predicted_mask": png("#ff0000", (20, 8, 56, 40))}
    sample = Mistake(input="a.png", true="", predicted="", detail="IoU 0.31", image=png("grey"), **masks)
    found = Diagnostics(mistakes=[sample] * 3, typical=[sample] * 2, colours={"road": "#ff0000"})
    monitor = Monitor(name="iou", higher_is_better=True)
    return scored({"loss": 0.5, "iou": 0.6}, task="segmentation", monitor=monitor, diagnostics=found)


def several(path):
    """Sweeps from two machines, and of three tasks."""
    pictures = store(path / "pictures", [classifier(), segmenter()])
    pictures.trial(1).config_file.write_text(pictures.trial(1).config_file.read_text().replace("mlp", "fcn"))
    return compared(pictures, on_a_gpu(path / "gpu"), regression(path / "houses"))


def search(path, count=200):
    chance, trials = random.Random(0), []
    for number in range(count):
        lr, batch = 10 ** chance.uniform(-5, 0), 2 ** chance.randint(4, 9)
        settings = {"lr": lr, "batch": batch, "precision": chance.choice(["fp32", "bf16"])}
        if number % 40 == 7:
            trials.append(trial(settings, status="diverged", reason="It ran away.", events=losses(2, 1e26)))
            continue
        rate, speed = 0.5 / (1 + (math.log10(lr) + 2.5) ** 2), 400 * batch**0.5 * chance.uniform(1, 1.2)
        events, loss = training([speed] * 8, batch, rate, 1e6 * batch), 0.05 + 2.3 * math.exp(-8 * rate)
        metrics = {"val_loss": 1.1 * loss, "val_accuracy": 1 - loss / 2.6, "peak_memory_bytes": 10**6 * batch}
        trials.append(trial(settings, speed, metrics=metrics, events=events))
    return in_memory(path, trials, list(settings), search=SearchRecord(objective="loss"))


def many_models(path):
    trials = [trial({"model": f"network_{n}"}, 1000 + n, events=training()) for n in range(40)]
    return in_memory(path, trials, ["model"])


def many_classes(path):
    counts = [(n, n, 5) for n in range(1000)] + [(777, 3, 50), (777, 4, 50)]
    confusion = Confusion(classes=[f"c{n}" for n in range(1000)], counts=counts)
    return compared(store(path, [trial(confusion=confusion)]))


def users_text(path):
    """Markup wherever the user's text can go."""
    text = HOSTILE + SCRIPT
    found = Diagnostics(
        scatters=[Scatter(name=text, true=[1, 2], predicted=[1, 3])],
        curves=[ranking(text)],
        mistakes=[Mistake(input=text, true=text, predicted=text, detail=text)],
    )
    rest = {
        "events": training(),
        "confusion": Confusion(classes=[text, "猫"], counts=[(0, 0, 1), (1, 0, 1)]),
        "profile": profile(text, [text], text),
        "diagnostics": found,
        "machine": {"cpu": text},
        "warnings": [text],
        "task": "classification",
        "applied": Applied(task_reason=text),
    }
    trials = [trial({"model": name}, **rest) for name in (LABEL, text, "猫")]
    trials.append(trial({"model": "x"}, status="error", reason=text))
    return compared(store(path, trials, ["model"], arguments=[text], search=SearchRecord(objective="speed")))


SWEEPS = {
    "1 trial": lambda path: compared(store(path, [classifier()])),
    "repeats": lambda path: compared(grid(path, {"device": ["cpu", "mps"], "batch": [16, 64, 256]}, 2)),
    "3 words": lambda path: compared(
        grid(
            path,
            {"model": ["mlp", "mobilenet_v3_small"], "precision": ["fp32", "bf16"], "compile": [False, True]},
        )
    ),
    "diverged": mixed,
    "interrupted": interrupted,
    "a GPU": lambda path: compared(on_a_gpu(path)),
    "format 1": lambda path: compared(SweepFolder(next(ROOT.glob("tests/fixtures/format-1/outputs/2*")))),
    "several sweeps": several,
    "200 trials": search,
    "40 models": many_models,
    "1000 classes": many_classes,
    "the user's text": users_text,
}
