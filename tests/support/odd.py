"""Datasets and models of the shapes that users bring. All have the same data and the same layers."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import IterableDataset, get_worker_info

from tests.support import custom

X = torch.randn(36, 4, generator=torch.Generator().manual_seed(1))
Y = X[:, :3].argmax(1)
ROWS = list(zip(X, Y.tolist(), strict=True))


def use(group, name, *arguments):
    return custom.use(group, f"{__name__}.{name}", *arguments)


def ragged(x, number):
    """Rows whose sum is `x`."""
    return (x / (1 + number % 4)).expand(1 + number % 4, 4)


def sort_and_pad(samples):
    sequences, labels = zip(*sorted(samples, key=lambda sample: -len(sample[0])), strict=True)
    return pad_sequence(sequences, True, 9), torch.tensor(labels), torch.tensor(list(map(len, sequences)))


class WithCollate(list):
    collate_fn = staticmethod(sort_and_pad)


SAMPLES = {
    "pair": lambda x, y, n: (x, y),
    "dict": lambda x, y, n: {"features": x, "label": y},
    "named": lambda x, y, n: {"features": x.tolist(), "kind": "abc"[y], "id": f"#{n}"},
    "halves": lambda x, y, n: (x[:2], x[2:], y),
    "nested": lambda x, y, n: ((x[:2], x[2:]), y),
    "keyed_halves": lambda x, y, n: {"right": x[2:], "labels": y, "left": x[:2]},
    "numbered": lambda x, y, n: (x, y, n),
    "one_hot": lambda x, y, n: {"features": x, "y": functional.one_hot(torch.tensor(y), 3).float()},
    "ragged": lambda x, y, n: (ragged(x, n), y),
    "with_lengths": lambda x, y, n: (ragged(x, n), 1 + n % 4, y),
    "own_collate": lambda x, y, n: (ragged(x, n), y),
    "words": lambda x, y, n: (" ".join(map(repr, x.tolist())), y),
    "amounts": lambda x, y, n: {"left": x[:2], "right": x[2:], "target": x.sum()},
    "unlabelled": lambda x, y, n: x,
}


def samples(shape):
    made = [SAMPLES[shape](x, y, number) for number, (x, y) in enumerate(ROWS)]
    kind = WithCollate if shape == "own_collate" else list
    return kind(made[:24]), kind(made[24:])


@dataclass
class Output:
    hidden: torch.Tensor
    logits: torch.Tensor


class One(nn.Module):
    def __init__(self, num_classes=3, returns="tensor"):
        super().__init__()
        self.returns, self.body, self.head = returns, nn.Linear(4, 5), nn.Linear(5, num_classes)

    def compute(self, x):
        hidden = self.body(x).tanh()
        logits = self.head(hidden)
        return {
            "tensor": logits,
            "tuple": (hidden, logits),
            "dict": {"hidden": hidden, "scores": logits},
            "object": Output(hidden, logits),
            "twice": (logits, -logits),
            "penalised": (logits, hidden.square().mean()),
        }[self.returns]

    def forward(self, x):
        return self.compute(x)


class Two(One):
    def forward(self, left, right):
        return self.compute(torch.cat([left, right], dim=1))


class Whole(One):
    def forward(self, batch):
        return self.compute(batch["features"])


class Summing(One):
    def forward(self, sequences, lengths):
        is_real = torch.arange(sequences.shape[1], device=lengths.device) < lengths[:, None]
        return self.compute((sequences * is_real[..., None]).sum(1))


class Blind(One):
    def forward(self, sequences):
        return self.compute(sequences.sum(1))


class Parsing(One):
    def forward(self, texts):
        return self.compute(self.body.weight.new_tensor([list(map(float, text.split())) for text in texts]))


def smoothed(logits, labels):
    return functional.cross_entropy(logits, labels, label_smoothing=0.2)


class Optional(One):
    """As transformers' models are."""

    def forward(self, left, right, labels=None):
        logits = self.compute(torch.cat([left, right], dim=1))
        return {"logits": logits} | ({} if labels is None else {"loss": smoothed(logits, labels)})


class EitherOr(One):
    def forward(self, x, target=None):
        return self.compute(x) if target is None else smoothed(self.compute(x), target)


class InParts(One):
    def forward(self, batch):
        loss = smoothed(self.compute(batch["features"]), batch["label"])
        return {"first": loss / 4, "second": 3 * loss / 4}


class Squeezing(One):
    def forward(self, left, right, target):
        predicted = self.compute(torch.cat([left, right], dim=1)).squeeze(1)
        return (predicted - target).square().mean(), predicted


class Reconstructing(One):
    def forward(self, x):
        loss = (self.compute(x) - x[:, :3]).square().mean()
        return {"loss": loss}


class Regularised(One):
    def forward(self, x):
        return {"logits": self.compute(x), "loss": self.head.weight.square().sum()}


def loss_of_first_class(model, batch):
    """A mean over some of the samples, so micro-batches count differently."""
    x, y = batch
    errors = (model(x) - x[:, :3]).square().sum(1) * (y == 0)
    return errors.sum() / count_first_class(batch).clamp_min(1), {"positive": x[:, 0] > 0}


def count_first_class(batch):
    return (batch[1] == 0).sum()


def noisy_loss(model, batch):
    return functional.cross_entropy(model(batch[0] + torch.randn_like(batch[0])), batch[1])


def normed():
    return nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5, momentum=0.5), nn.Dropout(0.2), nn.Linear(5, 3))


class Rows(IterableDataset):
    def __init__(self, start=0, stop=24, shards=False):
        self.start, self.stop, self.shards = start, stop, shards

    def __iter__(self):
        worker = get_worker_info() if self.shards else None
        return iter(
            ROWS[self.start : self.stop][
                slice(worker.id, None, worker.num_workers) if worker else slice(None)
            ]
        )


class Counted(Rows):
    """It shuffles with a generator of its own, so each pass depends on those before."""

    def __init__(self, length=24):
        self.generator, self.length = torch.Generator().manual_seed(3), length

    def __len__(self):
        return self.length

    def __iter__(self):
        return (ROWS[row] for row in torch.randperm(24, generator=self.generator))


class Endless(IterableDataset):
    def __iter__(self):
        while True:
            x = torch.randn(4)
            yield {"features": x, "label": int(x[:3].argmax())}


def streams(kind):
    return {
        "finite": (Rows(), Rows(24, 36)),
        "sharded": (Rows(shards=True), Rows(24, 36)),
        "counted": (Counted(), ROWS[24:]),
        "miscounted": (Counted(30), ROWS[24:]),
        "endless": (Endless(), Endless()),
        "alone": Rows(0, 36),
        "generator": iter(ROWS),
    }[kind]


class Bigram(nn.Embedding):
    """As nanoGPT, which without targets computes only the last position."""

    def __init__(self, num_classes, is_lazy=True):
        super().__init__(num_classes, num_classes)
        self.is_lazy = is_lazy

    def forward(self, tokens, targets=None):
        logits = super().forward(tokens)
        if targets is None:
            return logits[:, -1:] if self.is_lazy else logits, None
        return logits, functional.cross_entropy(logits.view(-1, logits.shape[-1]), targets.view(-1))


def masks():
    return [{"image": image, "target": (image[0] > 0.5).long()} for image in torch.rand(10, 3, 16, 16)]
