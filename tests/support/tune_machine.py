"""A made-up machine for `tune`'s search, on which the whole grid takes no time."""

import itertools
import random
from dataclasses import dataclass, field

from runner.records.tuning import Mode, Space
from runner.tune.evidence import Evidence, Probe
from runner.tune.search import Search

PRECISIONS, ACTIVATIONS = ["fp32", "bf16", "fp16"], ["keep", "recompute", "disk", "both"]
GRID_36 = Space([4, 8, 16, 32, 64, 128], [1], PRECISIONS[:2], ACTIVATIONS[:3])
LADDER = sorted(factor * 2**power for factor in (1, 3) for power in range(12))
EVERYTHING = Space(LADDER, [1, 4], PRECISIONS, ACTIVATIONS)


@dataclass
class Machine:
    """Times are in units of one fp32 sample, and sizes in MB."""

    room: float = 500
    fixed: float = 60
    per_sample: float = 10
    # What a pass and an update cost whatever the batch.
    pass_time: float = 4
    update_time: float = 1
    # Beyond this batch the caches overflow.
    cache_batch: float = 1e9
    times: dict = field(
        default_factory=lambda: {"bf16": 0.6, "fp16": 0.62, "recompute": 1.3, "disk": 1.2, "both": 1.35}
    )
    sizes: dict = field(
        default_factory=lambda: {"bf16": 0.55, "fp16": 0.55, "recompute": 0.2, "disk": 0.12, "both": 0.15}
    )
    train_samples: int = 50_000
    noise: float = 0
    # The status of a setting, or of its confirmation, where it is not down to memory.
    fails: object = lambda setting, is_confirmation: None
    seed: int = 0

    def __post_init__(self):
        self.ran, self._random = [], random.Random(self.seed)

    @classmethod
    def drawn(cls, seed, noise=0.01):
        """From a CPU that emulates half precision to a GPU that waits for its launches."""
        draw = random.Random(seed).uniform
        half, recompute = 2 ** draw(-2, 1), draw(1.2, 1.5)
        times = {"bf16": half, "fp16": half * draw(0.97, 1.3), "recompute": recompute}
        times |= {"disk": draw(1.15, 3), "both": recompute * draw(1.02, 1.3)}
        kept = draw(0.15, 0.7)
        sizes = {"bf16": 0.55, "fp16": 0.55, "recompute": kept, "disk": 0.7 * kept, "both": 0.85 * kept}
        fixed = draw(20, 300)
        return cls(
            fixed=fixed,
            per_sample=(500 - fixed) / 2 ** draw(2.1, 6.9),
            pass_time=2 ** draw(-2, 6),
            cache_batch=2 ** draw(3, 12),
            times=times,
            sizes=sizes,
            noise=noise,
            seed=seed,
        )

    def memory(self, setting):
        share = self.sizes.get(setting.precision, 1) * self.sizes.get(setting.activations, 1)
        return self.fixed + self.per_sample * share * setting.batch

    def speed(self, setting):
        if self.memory(setting) > self.room:
            return 0
        work = setting.batch * self.times.get(setting.precision, 1)
        work *= max(1, setting.batch / self.cache_batch) ** 0.2
        one_pass = (self.pass_time + work) * self.times.get(setting.activations, 1)
        return setting.batch / (one_pass + self.update_time / setting.accumulation)

    def run(self, setting, is_confirmation):
        self.ran.append((setting, is_confirmation))
        status = self.fails(setting, is_confirmation) or ("ok" if self.speed(setting) else "oom")
        if status != "ok":
            return Probe(setting, status, len(self.ran) - 1, is_confirmation)
        luck = self._random.gauss(1, self.noise / (2 if is_confirmation else 1))
        sizes = (1e6 * self.memory(setting), 1e6 * self.room, self.train_samples)
        return Probe(setting, "ok", len(self.ran) - 1, is_confirmation, luck * self.speed(setting), *sizes)

    def search(self, space, evidence=None, run=None):
        evidence = evidence or Evidence()
        Search(space, evidence, run or self.run).run()
        return evidence


def grid(space):
    modes = [Mode(*pair) for pair in itertools.product(space.precisions, space.activations)]
    settings = [space.setting(batch, mode) for batch in space.batches for mode in modes]
    if space.effective_batch:
        return settings
    return [each._replace(accumulation=passes) for each in settings for passes in space.accumulations]
