"""Which speed-ups are on, and why any that was wanted is not."""

from runner.devices import Device
from runner.errors import warn
from runner.spec.device import DeviceSpec


class SpeedupFlags:
    def __init__(self, spec: DeviceSpec, device: Device) -> None:
        asked: dict[str, bool | None] = spec.speedups.model_dump()
        if asked["resident_data"] and asked["batched_transforms"] is None:
            asked["batched_transforms"] = True
        asked["compile"] = spec.compile
        defaults = device.fast_defaults() if spec.engine == "fast" else set()
        self.asked, self._verb = asked, "Trained" if spec.mode == "train" else "Ran"
        self.on = {name: name in defaults if wish is None else wish for name, wish in asked.items()}
        self.left_out: dict[str, str] = {}
        # For each reason against a speed-up, the other speed-up that would remove that reason, if any.
        self._cures: dict[str, list[str | None]] = {name: [] for name in asked}
        for name, reason in device.refused_speedups().items():
            self.leave_out(name, reason)

    def __getitem__(self, name: str) -> bool:
        return self.on[name]

    def could_apply(self, name: str) -> bool:
        """Whether asking for it, and for the speed-ups that it needs, would turn it on."""
        return all(cure and self.could_apply(cure) for cure in self._cures[name])

    def leave_out(self, name: str, reason: str, cure: str | None = None) -> None:
        self._cures[name].append(cure)
        if not self.on[name]:
            return
        self.on[name] = False
        self.left_out[name] = reason
        if self.asked[name]:
            warn(f"{self._verb} without {name}: {reason}.")
