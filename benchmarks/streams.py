"""Times a sweep of sixteen small trials on CUDA, one after another and side by side."""

from benchmarks import product
from benchmarks.tables import print_table

_TRIALS = 16
# Each trial then trains for a few seconds.
EPOCHS = {"mlp": 20, "resnet18": 3}
_SAMPLES = 20_000


def report(models: list[str]) -> None:
    rows = []
    for model in models:
        settings = (
            *(
                f"model={model}",
                "device=cuda",
                "batch=32",
                f"epochs={EPOCHS[model]}",
                f"seed=range({_TRIALS})",
            ),
            *("dataset=synthetic", f"dataset.limit={_SAMPLES}", "dataset.val_limit=1000"),
        )
        alone, together = (product.run(*settings, f"streams={streams}") for streams in (1, _TRIALS))
        if not all(result["shared_device"] for result in together.results):
            raise SystemExit(
                f"Not every trial of {model} was trained side by side:\n{together.shown[-2000:]}"
            )
        # From the first trial's start to the last one's end, without the start of the command.
        in_turn = sum(result["metrics"]["total_seconds"] for result in alone.results)
        at_once = max(result["metrics"]["total_seconds"] for result in together.results)
        pairs = zip(alone.results, together.results, strict=True)
        same = sum(one["scores"] == other["scores"] for one, other in pairs)
        rows.append(
            {
                "model": model,
                "streams=1": f"{alone.wall_seconds:.1f}",
                f"streams={_TRIALS}": f"{together.wall_seconds:.1f}",
                "ratio": f"{alone.wall_seconds / together.wall_seconds:.2f}x",
                "ratio of the trials alone": f"{in_turn / at_once:.2f}x",
                "identical scores": f"{same} of {_TRIALS}",
            }
        )
        print(rows[-1], flush=True)
    print_table(f"Seconds of the whole command for {_TRIALS} trials", rows)
