"""`python -m runner predict TRIAL INPUT`: a trained model's answers, as CSV."""

import argparse
import os
import shutil
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from runner.cli.flags import Parser
from runner.cli.jobs import add_weights_flag, run_job
from runner.cli.trained import (
    PREDICTING_KEYS,
    READING_KEYS,
    describe_choice,
    for_predicting,
    shown_path,
    writable,
)
from runner.errors import RequestError
from runner.records.files import read_record, replacing, writing
from runner.records.inference import ChosenTrial, Sampling
from runner.records.outputs import OUTPUTS, new_sweep_name
from runner.records.preprocessing import Preprocessing
from runner.spec.values import absolute

_JOB = "runner.inference.writing:write_predictions"


def main(arguments: Sequence[str]) -> int:
    flags = _parser().parse_intermixed_args(arguments)
    trial = for_predicting(flags.trial, flags.weights, flags.settings)
    out, masks = _destinations(flags, trial)
    print(f"Using {describe_choice(trial)}", file=sys.stderr)
    # Even standard output goes through a file, so that a run that fails prints no rows.
    with ExitStack() as stack:
        file = (
            stack.enter_context(replacing(out))
            if out
            else Path(stack.enter_context(TemporaryDirectory()), "rows")
        )
        found = _predict(trial, flags, file, masks)
        if not out and found["text"] is not None:
            print(found["text"])
        elif not out:
            shutil.copyfileobj(stack.enter_context(file.open("rb")), sys.stdout.buffer)
    if out:
        print(f"Wrote {found['rows']:,} row{'s' * (found['rows'] != 1)} to {shown_path(out)}")
    if masks:
        print(f"The masks are in {shown_path(masks)}", file=sys.stderr)
    return 0


def _parser() -> Parser:
    parser, usual = Parser("predict", "Write a trained model's answer for each input, as CSV."), Sampling()
    add = parser.add_argument
    add("trial", help="a trial's folder, or a sweep for its best trial")
    add("input", help="a folder of images or one image, a table, a .jsonl, an .npz, or a prompt")
    add("settings", nargs="*", default=[], help=f"key=value, for {', '.join(PREDICTING_KEYS + READING_KEYS)}")
    add(
        "--out",
        "--output",
        "-o",
        help="the CSV file to write (default: standard output), or a folder for masks",
    )
    add_weights_flag(parser)
    add("--skip-unreadable", action="store_true", help="leave out damaged images, with a warning")
    add("--length", type=int, help=f"how many tokens a language model adds (default: {usual.length})")
    add(
        "--temperature",
        type=float,
        help=f"0 takes the likeliest token (default: {usual.temperature:g}; for model=hf, 0)",
    )
    add("--seed", type=int, help=f"of a language model's draws (default: {usual.seed})")
    return parser


def _destinations(flags: argparse.Namespace, trial: ChosenTrial) -> tuple[Path | None, Path | None]:
    """The CSV file, and the folder for masks."""
    out, masks = flags.out and absolute(flags.out), None
    if (record := read_record(trial.folder.preprocessing_file, Preprocessing)) and record.has_masks:
        if out and (out.is_dir() or not out.suffix):
            out, masks = None, out
        else:
            masks = out.with_name(f"{out.stem}_masks") if out else OUTPUTS / "predictions" / new_sweep_name()
        if masks and masks.exists() and (not masks.is_dir() or any(masks.iterdir())):
            raise RequestError(f"{masks} is not empty, and masks never replace a file. Give another --out.")
    out = out and _checked_output(out, flags.input, trial)
    return out, masks and writable(masks, "--out").resolve()


def _checked_output(out: Path, given: str, trial: ChosenTrial) -> Path:
    sources = {"the input": absolute(given), "the trial's data": trial.spec.dataset.path}
    for what, path in sources.items():
        if path and out.exists() and os.path.exists(path) and out.samefile(path):  # noqa: PTH110
            raise RequestError(f"--out {out} is {what}, which would be lost. Give another file.")
    if out.suffix.lower() not in (".csv", ".txt", "") or (out.exists() and not out.is_file()):
        raise RequestError(f"--out {out} is not a CSV file. Name one, such as predictions.csv.")
    return writable(out, "--out").resolve()


def _predict(trial: ChosenTrial, flags: argparse.Namespace, file: Path, masks: Path | None) -> dict[str, Any]:
    sampling = {key: value for key in Sampling.model_fields if (value := getattr(flags, key)) is not None}
    options = {"given": flags.input, "sampling": sampling, "skip_unreadable": flags.skip_unreadable}
    job = partial(run_job, _JOB, "Predicting", trial, file=str(file), **options)
    if masks is None:
        return job(masks=None)
    with writing(masks), TemporaryDirectory(dir=masks.parent, prefix=".") as scratch:
        found = job(masks=[f"{scratch}/masks", shown_path(masks)])
        Path(scratch, "masks").replace(masks)
    return found
