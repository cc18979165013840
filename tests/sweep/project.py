"""A user's folder with a model of their own, for the tests of what a sweep records and repeats."""

import json

import torch

from runner.records.outputs import TrialFolder
from tests.support import command

MODEL = """
from pathlib import Path

from torch import nn

from parts.layers import activation


class Net(nn.Sequential):
    def __init__(self, num_classes, width):
        dropout = float((Path(__file__).parent / "dropout.txt").read_text())
        hidden = (nn.Linear(3 * 8 * 8, width), activation(), nn.Dropout(dropout))
        super().__init__(nn.Flatten(), *hidden, nn.Linear(width, num_classes))
"""
LAYERS = "from torch import nn\n\n\ndef activation():\n    return nn.ReLU()\n"
SETTINGS = ("model=mine", "device=cpu", "dataset.size=8", "dataset.limit=256", "lr=0.01")


def write_project(folder):
    files = {
        "mine.py": MODEL,
        "parts/layers.py": LAYERS,
        "dropout.txt": "0.2",
        "conf/model/mine.yaml": "_target_: mine.Net\nwidth: 16\n",
        "unused.py": "PASSWORD = 'stray'\n",
        "conf/model/unused.yaml": "_target_: unused.Net\ntoken: stray\n",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def change_activation(folder):
    (folder / "parts/layers.py").write_text(LAYERS.replace("ReLU", "Tanh"))


def succeed(folder, *arguments, **options):
    done = command(folder, *arguments, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return " ".join((done.stderr + done.stdout).split())


def trial_in(folder, name, number=0):
    return TrialFolder(folder / "outputs" / name / str(number))


def losses(trial):
    return {(e.kind, e.step): e.values["loss"] for e in trial.read_history() if "loss" in e.values}


def same_weights(first, second, file="checkpoint.pt"):
    ours, theirs = (torch.load(trial.path / file, weights_only=True) for trial in (first, second))
    return ours.keys() == theirs.keys() and all(torch.equal(ours[key], theirs[key]) for key in ours)


def snapshot(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def record_of(folder, name):
    return json.loads((folder / "outputs" / name / "sweep.json").read_text())
