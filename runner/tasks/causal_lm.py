"""The next token, as a Hugging Face language model predicts it. Only the marked tokens are trained on."""

import math
import sys
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from runner.common.text import first_line
from runner.errors import RequestError, UnsupportedError
from runner.tasks.base import Observed, Score, Task
from runner.tasks.chunked_loss import ChunkLoss, NextTokens, summed_loss

# Half precision and the routing of experts both move a model's outputs by less than this share.
_ROUNDING = 0.05


class CausalLanguageModel(Task):
    modality = "text"
    target_kind = "tokens"
    supports_cuda_graphs = True
    frameworks = ("torch", "mlx")

    def __init__(self, vocab_size: int, is_packed: bool = False) -> None:
        super().__init__()
        self.chunk_loss = ChunkLoss()
        self._vocab_size, self._is_packed = vocab_size, is_packed

    def run_model(self, model: Any, inputs: dict[str, Tensor]) -> NextTokens:
        # With a cache or an attention mask, transformers would let packed samples see each other.
        states = model.base_model(**inputs, use_cache=False)[0]
        config, head, kind = model.config.get_text_config(), model.get_output_embeddings(), states.device.type
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        states = states if scale == 1 else states * scale
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else states.dtype
        cap = getattr(config, "final_logit_softcapping", None)
        return NextTokens(states.to(dtype), head.weight, head.bias, cap)

    def infer(self, model: Any, inputs: dict[str, Tensor]) -> Tensor:
        logits: Tensor = model(**inputs, use_cache=False).logits
        return logits

    def loss(self, outputs: NextTokens, targets: Tensor) -> Tensor:
        return summed_loss(outputs, targets, self.chunk_loss) / self.loss_denominator(targets).clamp_min(1)

    def loss_denominator(self, targets: Tensor) -> Tensor:
        return (targets >= 0).sum()

    @torch.no_grad()
    def check_model(self, model: Any) -> None:
        """Architectures differ in how they make their logits, and in whether they can keep samples apart."""
        ids = (
            torch.tensor([[3, 4, 5, 9, 8, 7], [6, 7, 8, 9, 8, 7], [6, 7, 8, 9, 8, 7]]) + self._vocab_size // 2
        )
        ids, name = ids % self._vocab_size, model.config.model_type
        try:
            ours, theirs = (run(model, {"input_ids": ids[:1]}) for run in (self.run_model, self.infer))
            gap = (ours.logits() - theirs.float()).norm() / theirs.float().norm()  # type: ignore[union-attr]
        except (AttributeError, TypeError) as error:
            raise UnsupportedError(
                f"A {name} model has no plain head ({first_line(error)}). Choose another."
            ) from None
        if gap > _ROUNDING:
            raise UnsupportedError(f"A {name} model makes its logits in a way of its own. Choose another.")
        if self._is_packed and not self._keeps_apart(model, ids):
            raise RequestError(f"A {name} model lets packed samples see each other. Add dataset.pack=false.")

    def _keeps_apart(self, model: Any, ids: Tensor) -> bool:
        """Only the first samples of two rows differ. A third row is one sample, to show what a leak does."""
        if any(isinstance(layer, torch.nn.Conv1d) for layer in model.modules()):
            return False  # A convolution along the text leaks too little to see while its weights are fresh.
        positions = torch.tensor([[0, 1, 2, 0, 1, 2]] * 2 + [[0, 1, 2, 3, 4, 5]])
        try:
            states = (
                self.run_model(model, {"input_ids": ids, "position_ids": positions}).states[:, 3:].float()
            )
        except (TypeError, ValueError):
            return False
        return bool((states[0] - states[1]).norm() <= _ROUNDING * (states[2] - states[1]).norm())

    def predict(self, outputs: NextTokens | Tensor) -> Tensor:
        return outputs.argmax(-1) if isinstance(outputs, Tensor) else outputs.likeliest()

    def observe(self, outputs: NextTokens, targets: Tensor) -> Observed:
        return {"right": (outputs.likeliest() == targets).sum(-1), "counted": (targets >= 0).sum(-1)}

    def scores(self, observed: Observed) -> dict[str, float]:
        return {"accuracy": int(observed["right"].sum()) / int(observed["counted"].sum())}

    def summarize(self, loss: float, samples: int, observed: Observed) -> Score:
        score = super().summarize(loss, samples, observed)
        if loss < math.log(sys.float_info.max):
            score.values["perplexity"] = math.exp(loss)
        return replace(score, targets=int(observed["counted"].sum()))

    def metric_inputs(self, outputs: NextTokens, targets: Tensor) -> tuple[Tensor, Tensor]:
        counts = targets >= 0
        return outputs._replace(states=outputs.states[counts]).logits().softmax(-1), targets[counts]

    def metric_arguments(self) -> dict[str, Any]:
        return {"task": "multiclass", "num_classes": self._vocab_size}
