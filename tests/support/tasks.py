"""A user's tasks, with the data and the models for them."""

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import TensorDataset

from runner.tasks import Task
from tests.support import custom

PADDING = -1


def use(group, name, *arguments):
    return custom.use(group, f"{__name__}.{name}", *arguments)


def sentences(same_length=False):
    """Each word's tag is its parity."""
    generator = torch.Generator().manual_seed(0)
    lengths = [4] * 36 if same_length else torch.randint(1, 30, (36,), generator=generator).tolist()
    words = [torch.randint(0, 50, (length,), generator=generator) for length in lengths]
    samples = [{"words": each, "tags": each % 2} for each in words]
    return samples[:24], samples[24:]


class Tagger(nn.Module):
    def __init__(self, packs=True):
        super().__init__()
        self.packs = packs
        self.embed, self.rnn, self.head = nn.Embedding(50, 6), nn.GRU(6, 6, batch_first=True), nn.Linear(6, 2)

    def forward(self, words, lengths):
        states = self.embed(words)
        if self.packs:
            packed = pack_padded_sequence(states, lengths.cpu(), batch_first=True, enforce_sorted=False)
            states, _ = pad_packed_sequence(self.rnn(packed)[0], batch_first=True)
        return {"logits": self.head(states)}


class Tagging(Task):
    """Dicts of sequences that differ in length, a mean over tokens, and a weight of its own."""

    monitor, higher_is_better = "tag_accuracy", True

    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.ones(()))

    @staticmethod
    def collate(samples):
        return {
            "words": pad_sequence([sample["words"] for sample in samples], batch_first=True),
            "lengths": torch.tensor([len(sample["words"]) for sample in samples]),
            "tags": pad_sequence([sample["tags"] for sample in samples], True, PADDING),
        }

    def split(self, batch):
        return (batch["words"], batch["lengths"]), batch["tags"]

    def run_model(self, model, inputs):
        return model(*inputs)

    def loss(self, outputs, targets):
        logits = outputs["logits"].float() * self.temperature
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=PADDING)

    def loss_denominator(self, targets):
        return (targets != PADDING).sum()

    def observe(self, outputs, targets):
        return {"right": (outputs["logits"].argmax(-1) == targets).sum(1), "all": (targets != PADDING).sum(1)}

    def scores(self, observed):
        return {"tag_accuracy": observed["right"].sum() / observed["all"].sum()}

    def baseline(self, observed):
        return 0.6


TAGGING = (*use("task", "Tagging"), *use("dataset", "sentences"), *use("model", "Tagger"))


def numbers(dtype="float32"):
    inputs = torch.randn(40, 5, generator=torch.Generator().manual_seed(0), dtype=getattr(torch, dtype))
    return TensorDataset(inputs, inputs.sum(1, keepdim=True))


class Regression(Task):
    def __init__(self, loss_function):
        super().__init__()
        self.loss_function = loss_function

    def model_arguments(self):
        return {"num_classes": 1}

    def loss(self, outputs, targets):
        return self.loss_function(outputs.float(), targets)


class Autoencoder(Task):
    def __init__(self, in_features):
        super().__init__()
        self.in_features = in_features

    def model_arguments(self):
        return {"num_classes": self.in_features}

    def split(self, batch):
        return batch[0], batch[0].flatten(1)

    def loss(self, outputs, targets):
        return functional.mse_loss(outputs.float(), targets)


class Mistaken(Task):
    def __init__(self, mistake):
        if mistake != "no_super":
            super().__init__()
        self.mistake = mistake
        self.monitor = "rmse" if mistake == "monitor" else "loss"

    def model_arguments(self):
        return {"num_classes": 1}

    def loss(self, outputs, targets):
        errors = (outputs - targets).square()
        return {"unreduced": errors, "number": 1.0}.get(self.mistake, errors.mean())

    def observe(self, outputs, targets):
        return {"error": (outputs - targets).mean()} if self.mistake == "reduced" else {}


class WithoutLoss(Task):
    pass


class CollatesWithSelf(Regression):
    def collate(self, samples):
        return samples


class WithHead(Task):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(3, 1)

    def model_arguments(self):
        return {"num_classes": 3}

    def loss(self, outputs, targets):
        return functional.mse_loss(self.head(outputs), targets)


class Jittered(torch.utils.data.Dataset):
    def __init__(self, shift):
        self.inputs = torch.randn(40, 5) + shift

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return self.inputs[index] + torch.randn(5) / 100, torch.ones(1)


def leaking(shift=0):
    whole = Jittered(shift)
    return whole, torch.utils.data.Subset(whole, range(10))


def half_untagged():
    train, val = sentences()
    for sample in (*train[:4], *val[:2]):
        sample["tags"] = torch.full_like(sample["tags"], PADDING)
    return train, val


class Guessing(Task):
    monitor, higher_is_better = "accuracy", True

    def loss(self, outputs, targets):
        return outputs.mean()

    def scores(self, observed):
        return {"accuracy": observed["is_right"].float().mean(), "ratio": torch.tensor(0.0) / 0}

    def baseline(self, observed):
        return 0.5


class RunningMean(Task):
    """It has no parameters, but a buffer that training changes."""

    def __init__(self, decay=0.5):
        super().__init__()
        self.decay = decay
        self.register_buffer("mean", torch.zeros(()))

    def loss(self, outputs, targets):
        if self.training:
            self.mean.lerp_(targets.float().mean(), 1 - self.decay)
        return (outputs - self.mean).square().mean()
