import random

from runner.config.composer import Composer
from runner.config.loader import ConfigLoader
from runner.config.plan import Plan

CHOICES = (
    ("model=mlp", "model=lenet"),
    ("seed=0", "seed=7", "seed=${batch}"),
    ("batch=8", "batch=32"),
    ("lr=0.1", "lr=1e-3", "lr=1"),
    ("clip=1", "clip=0.5", "clip=null"),
    ("optimizer.weight_decay=0", "optimizer.weight_decay=0.25"),
)


def test_trials_that_reuse_a_composition_get_what_hydra_composes_for_each():
    generator, shared = random.Random(0), Composer([])
    for _ in range(10):
        overrides = [generator.choice(options) for options in CHOICES]
        assert shared.spec(overrides) == Composer([]).spec(overrides)


def test_a_sweep_of_numbers_is_composed_once(monkeypatch):
    calls, load = [], ConfigLoader.load_configuration
    monkeypatch.setattr(ConfigLoader, "load_configuration", lambda *given: calls.append(1) or load(*given))
    plan = Plan(Composer(["model=mlp", "seed=range(5)", "lr=0.1,0.2"]))
    assert {(spec.seed, spec.lr) for spec in plan.specs} == {(s, lr) for s in range(5) for lr in (0.1, 0.2)}
    assert len(calls) == 2  # One is of the sweep as a whole.


def test_a_setting_that_reads_the_overrides_follows_each_trial():
    composer = Composer([])
    notes = [
        composer.spec([f"seed={seed}", "+model.note=${hydra:overrides.task.0}"]).model.arguments["note"]
        for seed in (1, 2)
    ]
    assert notes == ["seed=1", "seed=2"]
