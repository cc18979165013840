import argparse
from pathlib import Path

from benchmarks import (
    activations,
    fine_tuning,
    inference,
    kernels,
    large_table,
    overhead,
    product,
    streams,
    throughput,
    tune,
    whole_command,
)
from benchmarks.processes import in_fresh_process
from benchmarks.workloads import RIVALS, workloads

PARTS = (
    *("throughput", "whole_command", "streams", "startup", "per_trial", "scaling"),
    *("table", "table_start", "inference", "fine_tuning", "activations", "tune"),
)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description="Time runner beside its rivals.")
    parser.add_argument("--device", choices=["cpu", "cuda", "mps"], help="default: the best one here")
    parser.add_argument("--parts", nargs="+", choices=(*PARTS, "kernels"), default=PARTS)
    parser.add_argument(
        "--work",
        nargs="+",
        help="only these rows, for throughput, kernels, streams, fine_tuning or activations",
    )
    rivals = list(dict.fromkeys([*RIVALS, *whole_command.RIVALS]))
    parser.add_argument("--rivals", nargs="*", choices=rivals, default=rivals, help="default: all")
    parser.add_argument("--trials", nargs=2, type=int, default=(16, 64), help="for whole_command")
    parser.add_argument(
        "--rounds",
        type=int,
        help="default: 3, but 1 for whole_command, and for activations and tune on CUDA",
    )
    parser.add_argument("--disk", type=Path, default=product.ROOT / "build", help="where activations go")
    flags = parser.parse_args()
    device = flags.device or in_fresh_process("best_device")
    known = {work.name: work for work in workloads(device)}
    names = [*known, *(work.name for work in activations.WORKS), *fine_tuning.SHAPES]
    if unknown := set(flags.work or ()) - set(names):
        parser.error(f"no work named {', '.join(unknown)}; choose from {', '.join(names)}")
    wanted = flags.work or names
    rounds = flags.rounds or (1 if device == "cuda" else 3)
    chosen = [known[name] for name in wanted if name in known]
    if "kernels" in flags.parts and device == "mps":
        parser.error("torch's profiler sees no kernels on MPS; leave that part out, or use --device cpu")
    if not 0 < flags.trials[0] < flags.trials[1]:
        parser.error("--trials takes a smaller and a larger number of trials, such as 16 64")

    if "throughput" in flags.parts and chosen:
        throughput.report([work.against(flags.rivals) for work in chosen], flags.rounds or 3)
    if "kernels" in flags.parts:
        for work in chosen:
            if "limit" in work.rivals:
                kernels.report(work)
    if "whole_command" in flags.parts:
        whole_command.report(device, flags.rivals, flags.trials, flags.rounds or 1)
    if "streams" in flags.parts and device == "cuda":
        streams.report([model for model in streams.EPOCHS if model in (flags.work or streams.EPOCHS)])
    if "startup" in flags.parts:
        overhead.startup()
    if "per_trial" in flags.parts:
        overhead.per_trial(device)
    if "scaling" in flags.parts:
        overhead.scaling(device)
    if "table" in flags.parts:
        large_table.report_speed(device, flags.rivals, flags.rounds or 3)
    if "table_start" in flags.parts:
        large_table.report_start(device)
    if "inference" in flags.parts:
        inference.report(device)
    if "fine_tuning" in flags.parts:
        usual = fine_tuning.SHAPES[:1] if device == "cpu" else fine_tuning.SHAPES
        fine_tuning.report(device, [shape for shape in fine_tuning.SHAPES if shape in (flags.work or usual)])
    if "activations" in flags.parts and (works := [w for w in activations.WORKS if w.name in wanted]):
        activations.report(works, device, rounds, flags.disk.absolute())
    if "tune" in flags.parts:
        tune.report(device, rounds, flags.disk.absolute())


if __name__ == "__main__":
    main()
