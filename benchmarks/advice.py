"""Does the profiler's advice help? Profile three planted bottlenecks, then run each as advised.

python benchmarks/advice.py --device cuda
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from omegaconf import OmegaConf

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from runner.records.files import read_record  # noqa: E402
from runner.records.outputs import SweepFolder, TrialFolder  # noqa: E402
from runner.records.profile import Profile  # noqa: E402


def planted_cases(device: str) -> dict[str, list[str]]:
    """The overrides of each bottleneck. The first item names the model."""
    heavy = ["simplecnn", "dataset.size=128", "dataset.limit=1024", "batch=256", "steps=40"]
    if device == "cpu":
        heavy = ["mobilenet_v2", "speedups.channels_last=false", "steps=20"]
    return {
        "data": ["mlp", "model.hidden=[32]", "engine=plain", "augment=crop_flip", "batch=256", "steps=60"],
        "launch": [
            "mlp",
            f"model.hidden=[{','.join(['32'] * 16)}]",
            "dataset.size=8",
            "batch=16",
            "speedups.cuda_graph=false",
            "steps=300",
        ],
        "compute": heavy,
    }


def sweep(folder: Path, cases: dict[str, list[str]], *overrides: str) -> list[TrialFolder]:
    """Runs all cases in one command, by making each an option of a config group."""
    group = folder / "conf" / "case"
    group.mkdir(parents=True)
    for name, (model, *settings) in cases.items():
        config = OmegaConf.merge({"defaults": [{"override /model": model}]}, OmegaConf.from_dotlist(settings))
        (group / f"{name}.yaml").write_text(f"# @package _global_\n{OmegaConf.to_yaml(config)}")
    arguments = [f"+case={','.join(cases)}", "dataset=synthetic", "dataset.val_limit=16", *overrides]
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    done = subprocess.run(
        [sys.executable, "-m", "runner", *arguments, "hydra.sweep.dir=sweep"],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": paths},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return SweepFolder(folder / "sweep").trials()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    cases = planted_cases(device)
    with tempfile.TemporaryDirectory() as scratch:
        before = sweep(Path(scratch, "before"), cases, f"device={device}", "profile=true")
        diagnoses = {}
        for name, trial in zip(cases, before, strict=True):
            if (profile := read_record(trial.profile_file, Profile)) is None:
                sys.exit(f"The {name} case has no profile:\n{trial.log_file.read_text()}")
            diagnoses[name] = profile.diagnosis
        advised = {name: [*cases[name], *diagnoses[name].advice] for name in cases}
        after = sweep(Path(scratch, "after"), advised, f"device={device}")

        print(before[0].read_result().environment.chip)
        as_expected = True
        for name, *trials in zip(cases, before, after, strict=True):
            old, new = (trial.read_result().metrics.samples_per_second for trial in trials)
            print(f"\nPlanted: {name} (model={' '.join(cases[name])})\n  {diagnoses[name].sentence}")
            print(f"  before {old:,.0f} samples/s, after {new:,.0f}: {new / old:.2f}x")
            as_expected &= diagnoses[name].bound_by == name and new > old
    return 0 if as_expected else 1


if __name__ == "__main__":
    sys.exit(main())
