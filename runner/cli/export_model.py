"""`python -m runner export TRIAL --format onnx|safetensors|pt2|hf`: write a trained model for inference."""

import argparse
import importlib.util
import tempfile
from contextlib import suppress
from pathlib import Path

from runner.analysis.ranking import find_trial
from runner.cli.jobs import run_job
from runner.cli.rows import print_row
from runner.cli.trained import BASE_KEYS, choose, describe_choice, shown_path, writable
from runner.common.text import format_bytes
from runner.config.stored import read_changes
from runner.errors import RequestError
from runner.records.export import ExportedModel, Slot
from runner.records.files import replacing_folder, writing
from runner.records.inference import ChosenTrial
from runner.records.outputs import OUTPUTS, new_sweep_name
from runner.spec.values import absolute

# Each format but hf, which is a folder, is also its file's ending. These are the packages that it needs.
FORMATS = {"onnx": ("onnx", "onnxscript", "onnxruntime"), "safetensors": (), "pt2": (), "hf": ()}
_MERGING_JOB = "runner.tools.export.merged:export_merged"
_JOB = "runner.tools.export.trained_model:export_model"


def main(flags: argparse.Namespace, settings: list[str], form: str) -> int:
    if not flags.trial or flags.config_name or flags.config_dir:
        raise RequestError(f"--format {form} writes a trained model. Give a trial, and no config.")
    if missing := [name for name in FORMATS[form] if not importlib.util.find_spec(name)]:
        raise RequestError(f"--format {form} needs the extra `onnx`: pip install {' '.join(missing)}")
    changes = read_changes(settings, ("dataset.path", "data_dir", *BASE_KEYS))
    trial = choose(find_trial(flags.trial), flags.weights, {"device": "cpu", "precision": "fp32", **changes})
    if not trial.spec.trains_torch_module:
        raise RequestError(f"export takes PyTorch models. Keras reads {trial.weights_file} itself.")
    if form == "hf":
        return _write_folder(trial, absolute(flags.output or OUTPUTS / "exports" / new_sweep_name()))
    file = absolute(flags.output or OUTPUTS / "exports" / f"{new_sweep_name()}.{form}")
    if file.suffix != f".{form}" or file.is_dir():
        raise RequestError(f"--output should name a file that ends in .{form}, such as model.{form}.")
    if file.resolve() == (trial.spec.model.weights_file or Path()).resolve():
        raise RequestError(f"{file} holds the weights that the trial started from. Give another --output.")

    # A large ONNX model is several files. None appears until all have passed the check.
    with (
        writing(file),
        tempfile.TemporaryDirectory(dir=writable(file, "--output").parent, prefix=".") as scratch,
    ):
        exported = ExportedModel.model_validate(
            run_job(_JOB, "Exporting", trial, file=f"{scratch}/{file.name}")
        )
        written = [each.replace(file.with_name(each.name)) for each in sorted(Path(scratch).iterdir())[::-1]]
    print_row("weights", describe_choice(trial))
    print_row("takes", *map(_describe, exported.inputs))
    print_row("returns", *map(_describe, exported.outputs), exported.reading)
    sizes = ", ".join(map(str, exported.checked_batches))
    print_row("checked", f"read back, on batches of {sizes}. Largest error: {exported.error:.1e}")
    size = format_bytes(sum(each.stat().st_size for each in written))
    print(f"Wrote {shown_path(file)} ({size}), and a .json that describes it.")
    return 0


def is_hugging_face(name: str | None) -> bool:
    """Whether it names a trial of `model=hf`, for which hf is the usual format."""
    with suppress(RequestError):  # Exporting it will say what is wrong.
        return bool(name) and find_trial(name or "").model_dir.is_dir()
    return False


def _write_folder(trial: ChosenTrial, folder: Path) -> int:
    if not trial.spec.model.hf:
        raise RequestError("--format hf is for model=hf. Use --format safetensors, onnx or pt2.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise RequestError(
            f"{folder} is not an empty folder, and nothing is replaced. Give another --output."
        )
    with replacing_folder(writable(folder, "--output")) as scratch:
        exported = run_job(_MERGING_JOB, "Exporting", trial, folder=str(scratch))
    print_row("weights", describe_choice(trial))
    print_row("returns", exported["reading"])
    print_row("checked", f"read back as {exported['class']}. Largest error: {exported['error']:.1e}")
    size = format_bytes(sum(file.stat().st_size for file in folder.iterdir()))
    print(f"Wrote {shown_path(folder)} ({size}), with a runner.json that describes it.")
    return 0


def _describe(slot: Slot) -> str:
    return f"{slot.name} {slot.dtype} [{', '.join(map(str, slot.shape))}]"
