"""The training loss, summed on the device so that no step has to wait for it."""

import torch
from torch import Tensor


class LossSum:
    def __init__(self, total: Tensor) -> None:
        """Steps add to `total` in place."""
        self.total = total
        self._marked: list[Tensor] = []

    def mark(self) -> None:
        self._marked.append(self.total.clone())
        self.total.zero_()

    def take_marked(self) -> Tensor:
        marked, self._marked = self._marked, []
        return torch.stack(marked)

    def state_dict(self) -> dict[str, Tensor]:
        return {"total": self.total}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.total.copy_(state["total"])
