"""Which speed-ups are on, and why any that was wanted is not."""

from runner.errors import warn
from runner.spec import Spec
from runner.training.devices import Device

# Reasons that hold only while another speed-up is off.
_CURED_BY = {
    "it needs batched_transforms": "batched_transforms",
    "it needs deferred_loss": "deferred_loss",
    "the unfused optimizer reads values back from the GPU": "fused_optimizer",
}


class Switches:
    def __init__(self, spec: Spec, device: Device) -> None:
        asked: dict[str, bool | None] = spec.speedups.model_dump()
        if asked["resident_data"] and asked["batched_transforms"] is None:
            asked["batched_transforms"] = True
        asked["compile"] = spec.compile
        defaults = device.fast_defaults() if spec.engine == "fast" else set()
        self.asked = asked
        self.on = {name: name in defaults if wish is None else wish for name, wish in asked.items()}
        self.left_out: dict[str, str] = {}
        # Every reason against a speed-up, whether or not it was wanted.
        self._obstacles: dict[str, list[str]] = {name: [] for name in asked}
        for name, reason in device.refused_speedups().items():
            self.leave_out(name, reason)

    def __getitem__(self, name: str) -> bool:
        return self.on[name]

    def could_apply(self, name: str) -> bool:
        """Whether asking for it, and for the speed-ups that it needs, would turn it on."""
        cures = map(_CURED_BY.get, self._obstacles[name])
        return all(cure and self.could_apply(cure) for cure in cures)

    def leave_out(self, name: str, reason: str) -> None:
        self._obstacles[name].append(reason)
        if not self.on[name]:
            return
        self.on[name] = False
        self.left_out[name] = reason
        if self.asked[name]:
            warn(f"Trained without {name}: {reason}.")
