"""Measures the command's overhead around the training, and how it grows with the work."""

import statistics

from benchmarks import bare_trial, product
from benchmarks.tables import print_table


def startup() -> None:
    rows = []
    for argument, status in (("--help", 0), ("list", 0), ("bach=3", 2)):
        seconds = [product.run(argument, expected_status=status).wall_seconds for _ in range(5)]
        rows.append({"command": f"`python -m runner {argument}`", "s": f"{statistics.median(seconds):.2f}"})
    print_table("Commands that do not train, median of 5", rows)


def per_trial(device: str) -> None:
    one, twelve = (
        product.run("model=mlp", f"device={device}", "steps=2", "isolation=process", f"seed=range({count})")
        for count in (1, 12)
    )
    further = (twelve.wall_seconds - one.wall_seconds) / 11
    row = {
        "1 trial, s": f"{one.wall_seconds:.1f}",
        "12 trials, s": f"{twelve.wall_seconds:.1f}",
        "each further trial, s": f"{further:.2f}",
    }
    print_table("A sweep of two-step trials with isolation=process, their training included", [row])

    training, evaluation, trial = (
        statistics.fmean(result["metrics"][f"{name}_seconds"] for result in twelve.results[1:])
        for name in ("train", "eval", "total")
    )
    parts = {
        "its two steps": training,
        "evaluation": evaluation,
        "starting the device, data, model, saving": trial - training - evaluation,
        "its process, MLflow, the report": further - trial,
    }
    _print_parts("Where a further trial's time goes", parts)

    # Drop the first process, which also waits for torch to be imported.
    bare = [bare_trial.seconds_by_phase(device) for _ in range(12)][1:]
    parts = {phase: statistics.fmean(each[phase] for each in bare) for phase in bare_trial.PHASES}
    _print_parts("The same in plain PyTorch, with nothing measured, evaluated or saved", parts)


def _print_parts(title: str, parts: dict[str, float]) -> None:
    parts = parts | {"in all": sum(parts.values())}
    print_table(title, [{"part": part, "s": f"{seconds:.2f}"} for part, seconds in parts.items()])


def scaling(device: str) -> None:
    common = ("model=mlp", "model.hidden=[32]", "dataset=synthetic", f"device={device}")
    growing = {
        "samples": (20_000, lambda count: (f"dataset.limit={count}", "epochs=1")),
        "steps": (2_000, lambda count: (f"steps={count}",)),
        "trials": (6, lambda count: ("steps=2", f"seed=range({count})")),
    }
    rows = []
    for what, (smaller, overrides) in growing.items():
        for count in (smaller, 10 * smaller):
            run = product.run(*common, *overrides(count))
            metrics = run.results[-1]["metrics"]
            sizes = {
                "data MB": metrics["data_bytes"],
                "trial's RSS MB": metrics["peak_rss_bytes"],
                "parent's RSS MB": run.parent_rss_bytes,
            }
            row = {"work": f"{count:,} {what}", "wall s": f"{run.wall_seconds:.1f}"}
            rows.append(row | {name: f"{size / 1e6:,.0f}" for name, size in sizes.items()})
    print_table("Ten times the work", rows)
