"""What a recipe prescribes, apart from the overrides that it is run with."""

from omegaconf import OmegaConf
from pydantic import BaseModel

from runner.config.composer import Composer, explaining
from runner.config.plan import Plan
from runner.errors import RequestError
from runner.recipe import Protocol, Published
from runner.result import Metrics, flatten
from runner.text import did_you_mean


class _Recipe(BaseModel):
    """Gives a mistake in the block its full key."""

    published: Published


def read_protocol(composer: Composer) -> Protocol | None:
    """None unless the primary config has a `published` block."""
    if any(override.lstrip("+~").startswith("published") for override in composer.overrides):
        raise RequestError(
            "Published figures and tolerances cannot be overridden. Copy the recipe to ./recipes/."
        )
    if "published" not in composer.master:
        return None
    with composer.locating([]), explaining():
        block = OmegaConf.to_container(OmegaConf.masked_copy(composer.master, "published"))
        published = _Recipe.model_validate(block).published
    # A recipe with figures for a framework is a protocol in that one too.
    frameworks = {each.where["framework"] for each in published.references if "framework" in each.where}
    variants = [[], *([f"framework={framework}"] for framework in sorted(frameworks))]
    specs = [spec for variant in variants for spec in Plan(composer.as_published(*variant)).specs]
    trials = [flatten(spec.as_config()) for spec in specs]
    name = composer.name
    for metric in (*published.show, *(reference.metric for reference in published.references)):
        if metric not in Metrics.model_fields:
            raise RequestError(
                f"{name}: there is no metric '{metric}'.{did_you_mean(metric, Metrics.model_fields)}"
            )
    for reference in published.references:
        if not any(reference.where.items() <= trial.items() for trial in trials):
            raise RequestError(f"{name}: no trial of the recipe has {reference.where}. Correct that `where`.")
        if reference.step and any(trial["log_every"] != 1 for trial in trials):
            raise RequestError(f"{name}: the loss of a single step needs `log_every: 1`. Add that.")
    return Protocol(name=name, published=published, trials=trials)
