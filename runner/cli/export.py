"""`python -m runner export [TRIAL] [overrides]`: write a training program for a phone, or a trained model."""

import argparse
import glob
import importlib.util
import os
import sys
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from runner.cli import export_model
from runner.cli.flags import Parser, split_settings
from runner.cli.jobs import add_weights_flag
from runner.cli.rows import print_download, print_row
from runner.cli.trained import check_code, shown_path, writable
from runner.common import own_code
from runner.common.text import format_bytes, some_of
from runner.config.composer import Composer
from runner.config.plan import Plan
from runner.config.stored import read_changes, stored_spec
from runner.errors import RequestError
from runner.records.export import Export
from runner.records.files import remove_scratch_files, write_record
from runner.records.outputs import (
    OUTPUTS,
    SweepFolder,
    TrialFolder,
    enter_project,
    new_sweep_name,
    trial_name,
)
from runner.spec import Spec
from runner.spec.values import absolute
from runner.sweep import preflight
from runner.sweep.children import Children, NoAnswerError

# The settings that may differ from the trial's. None of them changes what its weights mean.
_CHANGEABLE = (
    *("batch", "activations", "offload.blocks", "memory_limit", "model.freeze"),
    *("data_dir", "dataset.path", "timeout"),
)
_PHONE_SETTINGS = {"device": "cpu", "precision": "fp32", "activations": "keep", "memory_limit": None}


def main(arguments: Sequence[str]) -> int:
    words, settings = split_settings(arguments)
    flags = _parser().parse_intermixed_args(words)
    output = flags.output and absolute(flags.output)
    form = flags.format or (output and output.suffix[1:])
    if form not in (*export_model.FORMATS, "pte") and export_model.is_hugging_face(flags.trial):
        form = "hf"
    if form in export_model.FORMATS:
        return export_model.main(flags, settings, form)
    if flags.weights:
        raise RequestError("A training program starts from the last weights. Leave out --weights.")
    specs, keys, weights = _from_trial(flags, settings) if flags.trial else _from_settings(flags, settings)
    for spec in specs:
        _check_exportable(spec)
    if output and len(specs) > 1:
        raise RequestError(f"These settings make {len(specs)} programs. Leave out --output, or choose one.")
    if output and (output.suffix != ".pte" or output.is_dir()):
        raise RequestError("--output should name a file that ends in .pte, .onnx, .pt2 or .safetensors.")
    if importlib.util.find_spec("executorch") is None:
        raise RequestError("export needs a package: pip install executorch==1.5.1")
    files = [writable(output or OUTPUTS / "exports" / f"{new_sweep_name()}.pte", "--output") for _ in specs]

    statuses = set()
    with closing(Children(reuse_imports=len(specs) > 1)) as children:
        preflight.fetch_data(specs, print_download)
        for spec, file in zip(specs, files, strict=True):
            print_row("export", trial_name(spec.as_config(), [*dict.fromkeys(["model", "batch", *keys])]))
            export = _export(spec, weights, file, children)
            _show(export, spec, file)
            statuses.add(export.status)
    return 0 if "ok" in statuses and statuses <= {"ok", "oom", "unsupported"} else 1


def _parser() -> Parser:
    parser = Parser("export", "Write an ExecuTorch program that trains, or a trained model for inference.")
    parser.add_argument("trial", nargs="?", help="take this trial's weights: SWEEP or SWEEP/N")
    formats = ["pte", *export_model.FORMATS]
    parser.add_argument("--format", choices=formats, help="default: the ending of --output, or else pte")
    parser.add_argument("--output", "-o", help="the file to write (default: a new one in outputs/exports)")
    add_weights_flag(parser)
    parser.add_argument("--config-name", "-cn", help="the primary config, in place of config.yaml")
    parser.add_argument("--config-dir", "-cd", help="a further folder of configs")
    parser.add_argument("--multirun", "-m", action="store_true", help=argparse.SUPPRESS)
    parser.epilog = f"Settings are key=value, as for training. A trial takes these: {', '.join(_CHANGEABLE)}."
    return parser


def _from_settings(
    flags: argparse.Namespace, settings: list[str]
) -> tuple[list[Spec], list[str], Path | None]:
    plan = Plan(Composer(settings, flags.config_name, flags.config_dir))
    return list({repr(spec): spec for spec in plan.specs}.values()), plan.keys, None


def _from_trial(flags: argparse.Namespace, settings: list[str]) -> tuple[list[Spec], list[str], Path | None]:
    if flags.config_name or flags.config_dir:
        raise RequestError("A trial brings its own settings. Leave out --config-name and --config-dir.")
    changes = read_changes(settings, _CHANGEABLE)
    trial = _finished_trial(flags.trial)
    enter_project(SweepFolder(trial.path.parent))
    check_code(trial)
    os.environ[own_code.IMPORT_FROM] = str(trial.code_dir)
    return [stored_spec(trial, _PHONE_SETTINGS | changes)], list(changes), trial.checkpoint_file


def _finished_trial(name: str) -> TrialFolder:
    path = Path(name)
    is_trial = path.name.isdecimal() and not any(
        (each / "sweep.json").is_file() for each in (path, OUTPUTS / path)
    )
    sweep = SweepFolder.find(str(path.parent) if is_trial and path.parent.name else name)
    finished = [
        trial
        for trial in sweep.trials()
        if trial.checkpoint_file.is_file() and (result := trial.read_result()) and result.status == "ok"
    ]
    chosen = [trial for trial in finished if not is_trial or trial.number == int(path.name)]
    if len(chosen) == 1:
        return chosen[0]
    if not finished:
        raise RequestError(
            f"{sweep.argument} has no finished trial with a checkpoint.pt, which Keras trials and those of "
            "`tune` never have. Train one in PyTorch first."
        )
    cause = f"{name} is not a finished trial" if is_trial else f"{name} has several trials"
    raise RequestError(f"{cause}. Name one: {some_of([f'{sweep.argument}/{t.number}' for t in finished])}.")


def _check_exportable(spec: Spec) -> None:
    if spec.activations in ("host", "disk", "both"):
        raise RequestError(
            f"activations={spec.activations} cannot be exported: it relies on autograd's hooks, which a "
            "program lacks. Use activations=recompute. docs/export.md sketches how an app could do it."
        )
    if not spec.trains_torch_module:
        raise RequestError("ExecuTorch takes PyTorch models. Use framework=torch.")
    if spec.model.hf or spec.adapter.is_lora:
        raise RequestError("A training program takes neither model=hf nor an adapter. Give another --format.")
    if spec.precision not in ("fp32", "auto"):
        raise RequestError("ExecuTorch trains without autocast or loss scaling. Use precision=fp32.")
    if spec.device not in ("auto", "cpu"):
        raise RequestError(f"ExecuTorch trains on the CPU only. Leave out device={spec.device}.")


def _export(spec: Spec, weights: Path | None, file: Path, children: Children) -> Export:
    arguments = [spec.as_config(), weights and str(weights), str(file)]
    try:
        export = Export.model_validate_json(children.ask("export", arguments, {}, spec.timeout))
    except NoAnswerError as error:
        return Export(status="error", reason=str(error), config=spec.as_config())
    finally:
        remove_scratch_files(file.parent, glob.escape(file.name))
    if export.status == "ok":
        write_record(_description_file(file), export)
    return export


def _description_file(file: Path) -> Path:
    return file.with_name(f"{file.name}.json")


def _show(export: Export, spec: Spec, file: Path) -> None:
    if not (export.status == "ok" and export.check and export.sgd):
        print(f"Not exported. {export.reason}\n", file=sys.stderr, flush=True)
        return
    check, sgd = export.check, export.sgd
    start = export.weights or spec.model.pretrained
    print_row("weights", ("published" if start is True else start) or f"fresh, from seed={spec.seed}")
    print_row("takes", ", ".join(f"{slot.name} {slot.dtype} {list(slot.shape)}" for slot in export.inputs))
    memory = f"{format_bytes(export.planned_bytes or 0)} planned"
    memory += f", within memory_limit={spec.memory_limit}" if spec.memory_limit else ""
    momentum = f" SGD's momentum adds {format_bytes(export.trained_bytes or 0)}." if sgd.momentum else ""
    print_row("memory", f"{memory}.{momentum}")
    if export.recomputed_blocks:
        print_row("recomputes", some_of(export.recomputed_blocks, 8))
    print_row(
        "checked",
        f"{len(check.losses)} steps of SGD (lr {sgd.lr:g}, momentum {sgd.momentum:g}) on this machine's CPU",
        f"ExecuTorch's losses: {'  '.join(f'{loss:.6f}' for loss in check.losses)}",
        f"PyTorch's losses:    {'  '.join(f'{loss:.6f}' for loss in check.torch_losses)}",
        f"Largest error in {check.gradients} gradients: {check.gradient_error:.1e}",
    )
    if export.notes:
        print_row("note", *export.notes)
    # Print the path without wrapping, so that it can be copied.
    print(
        f"Wrote {shown_path(file)} ({format_bytes(export.file_bytes or 0)}), and a .json that describes it.\n"
    )
