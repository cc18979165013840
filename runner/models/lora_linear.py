"""peft's LoRA layer, with the update added in the same kernel that computes it."""

from typing import Any

from peft.tuners import lora
from torch import Tensor, nn


class FusedLinear(lora.Linear):  # type: ignore[misc]
    """peft writes the update out, scales it and then adds it: three more passes over the layer's output."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.merged or self.disable_adapters or x.is_nested:
            return super().forward(x, *args, **kwargs)  # type: ignore[no-any-return]
        (name,) = self.lora_A
        rows = x.reshape(-1, x.shape[-1])
        outputs: Tensor = self.base_layer(rows)
        down, kept = self.lora_A[name], self.lora_dropout[name](rows)
        low = down(kept.to(down.weight.dtype) if self.cast_input_dtype_enabled else kept)
        up = self.lora_B[name].weight.to(outputs.dtype)
        outputs.addmm_(low.to(outputs.dtype), up.T, alpha=self.scaling[name])
        return outputs.view(*x.shape[:-1], outputs.shape[-1])


def fuse(layer: Any) -> None:
    # A subclass of nn.Linear may do anything with the shape of its input.
    if type(layer) is lora.Linear and type(layer.base_layer) is nn.Linear:
        layer.__class__ = FusedLinear
