"""A model for sequences."""

from torch import Tensor, nn

from runner.errors import RequestError


class LSTM(nn.Module):
    def __init__(
        self,
        input_shape: tuple[int, ...],
        num_classes: int,
        width: int = 64,
        layers: int = 1,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        if len(input_shape) != 2:
            raise RequestError(
                f"lstm takes samples of shape (time, features), and these have {input_shape}. "
                "For an .npz file, dataset.images=false keeps the samples as they are."
            )
        self.lstm = nn.LSTM(input_shape[1], width, layers, batch_first=True, dropout=dropout * (layers > 1))
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(width, num_classes)

    def forward(self, sequences: Tensor, lengths: Tensor | None = None) -> Tensor:
        """With `lengths`, the sequences are padded at their end."""
        states, _ = self.lstm(sequences)
        last = (
            states[:, -1] if lengths is None else states.take_along_dim(lengths[:, None, None] - 1, 1)[:, 0]
        )
        outputs: Tensor = self.head(self.dropout(last))
        return outputs
