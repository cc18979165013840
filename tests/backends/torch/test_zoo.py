"""Unusual but legal models and optimizers: both engines give the weights of a plain PyTorch loop."""

from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.nn import functional
from torch.nn.utils import parametrizations, prune
from torch.utils.data import TensorDataset

from tests.support.custom import use

IMAGES = torch.randn(16, 3, 6, 6, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(16) % 2


def images():
    return TensorDataset(IMAGES, LABELS), TensorDataset(IMAGES + 0.1, LABELS)


class Around(nn.Module):
    """A convolution that is wide enough for channels_last, then `middle(self, maps)`, then a head."""

    def __init__(self, middle, features=32 * 4, **members):
        super().__init__()
        self.conv, self.head, self.middle = nn.Conv2d(3, 32, 3, 3), nn.Linear(features, 2), middle
        for name, member in members.items():
            is_buffer = type(member) is torch.Tensor
            self.register_buffer(name, member) if is_buffer else setattr(self, name, member)

    def forward(self, inputs):
        return self.head(self.middle(self, self.conv(inputs).tanh()).flatten(1))


def weight(*shape, **options):
    return nn.Parameter(torch.randn(shape, **options) / 4)


def ids(maps):
    return torch.arange(len(maps) * 4, device=maps.device).view(-1, 4) % 7


def must_be_contiguous(_, maps):
    assert maps.is_contiguous()
    return maps


def moving_average(self, maps):
    if self.training:
        self.mean = 0.5 * self.mean + 0.5 * maps.detach().mean()
    return maps - self.mean


def counting(self, maps):
    self.calls += self.training
    return maps / (1 + self.calls)


def filling(self, maps):
    if self.centre is None:
        self.register_buffer("centre", maps.detach().mean())
    return (maps - self.centre).view(len(maps), -1)


def with_empty_buffer():
    model = Around(filling)
    model.register_buffer("centre", None)
    return model


def through(layer, features=32 * 4):
    return Around(lambda self, maps: self.layer(maps), features, layer=layer)


def tied():
    first, second = nn.Linear(2, 2), nn.Linear(2, 2)
    second.weight = first.weight
    return through(nn.Sequential(first, nn.Tanh(), second, first))


MODELS = {
    "sparse_module": lambda: Around(
        lambda s, m: m.flatten(1) + s.bag(ids(m)), bag=nn.EmbeddingBag(7, 128, sparse=True)
    ),
    "sparse_function": lambda: Around(
        lambda s, m: m.flatten(1) + functional.embedding(ids(m), s.table, sparse=True).sum(1),
        table=weight(7, 128),
    ),
    "sparse_buffer": lambda: Around(
        lambda s, m: (s.graph @ m.flatten(1).T).T, graph=torch.eye(128).to_sparse()
    ),
    "complex": lambda: Around(
        lambda s, m: torch.fft.ifft2(torch.fft.fft2(m) * s.w).real, w=weight(2, 2, dtype=torch.cfloat)
    ),
    "viewed_as_complex": lambda: Around(lambda _, m: torch.view_as_complex(m).abs(), 64),
    "float64_weight": lambda: Around(lambda s, m: m * s.w.float(), w=weight(2, dtype=torch.float64)),
    "transposed_weight": lambda: Around(lambda s, m: m @ s.w, w=nn.Parameter(torch.randn(2, 2).T)),
    "sliced_weight": lambda: Around(lambda s, m: m @ s.w, w=nn.Parameter(torch.randn(2, 4)[:, ::2])),
    "scalar_and_empty": lambda: Around(lambda s, m: m * s.w + s.none.sum(), w=weight(), none=weight(0)),
    "integer_weight": lambda: Around(
        lambda s, m: m * s.w, w=nn.Parameter(torch.tensor(2), requires_grad=False)
    ),
    "unused_weight": lambda: Around(lambda _, m: m, w=weight(3)),
    "viewed_weight": lambda: Around(lambda s, m: m.flatten(1) + s.w.view(1, -1), w=weight(1, 32, 2, 2)),
    "five_dimensions": lambda: Around(lambda s, m: m + s.b[0], b=torch.ones(1, 1, 32, 2, 2)),
    "views": lambda: Around(lambda _, m: m.view(len(m), -1)),
    "views_in_eval": lambda: Around(lambda s, m: m if s.training else m.view(len(m), -1)),
    "strided": lambda: Around(lambda _, m: m.as_strided((len(m), 128), (128, 1))),
    "asserts_layout": lambda: Around(must_be_contiguous),
    "reassigned_buffer": lambda: Around(moving_average, mean=torch.zeros(())),
    "python_counter": lambda: Around(counting, calls=0),
    "buffer_filled_then_view": with_empty_buffer,
    "tied": tied,
    "weight_norm": lambda: through(parametrizations.weight_norm(nn.Conv2d(32, 32, 1))),
    "spectral_norm": lambda: through(parametrizations.spectral_norm(nn.Conv2d(32, 32, 2)), 32),
    "pruned": lambda: through(prune.l1_unstructured(nn.Conv2d(32, 32, 2), "weight", 0.5), 32),
    "norms": lambda: through(
        nn.Sequential(nn.GroupNorm(4, 32), nn.InstanceNorm2d(32), nn.BatchNorm2d(32), nn.PReLU())
    ),
    "transposed_conv": lambda: through(
        nn.Sequential(nn.ConvTranspose2d(32, 8, 2, groups=2), nn.PixelShuffle(2)), 72
    ),
    "recurrent": lambda: Around(lambda s, m: s.rnn(m.flatten(2))[0], rnn=nn.LSTM(4, 4, batch_first=True)),
}
OPTIMIZERS = {
    "SGD": {"momentum": 0.9, "dampening": 0.5},
    "Adam": {"amsgrad": True, "maximize": True, "eps": 0.001},
    "AdamW": {"foreach": True, "eps": 0.001},
    **{name: {"eps": 0.001} for name in ("Adagrad", "Adamax", "NAdam", "RAdam", "RMSprop", "Adadelta")},
    "ASGD": {},
}


def model(kind):
    return MODELS[kind]()


def by_hand(name, make_optimizer, clip=None):
    torch.manual_seed(0)
    made = model(name)
    optimizer = make_optimizer(
        [parameter for parameter in made.parameters() if parameter.requires_grad], lr=0.02
    )
    for _ in range(2):
        for inputs, labels in zip(IMAGES.split(4), LABELS.split(4), strict=True):
            optimizer.zero_grad()
            functional.cross_entropy(made(inputs), labels).backward()
            gradients = [p.grad for p in made.parameters() if p.grad is not None]
            norm = torch.cat([gradient.to_dense().flatten().abs() for gradient in gradients]).norm()
            for gradient in gradients if clip and norm > clip else ():
                gradient.mul_(clip / norm)
            optimizer.step()
    return dict(made.state_dict())


def assert_both_engines_agree(train, device, name, optimizer, arguments, clip=None):
    expected = by_hand(name, partial(getattr(optim, optimizer), **arguments), clip)
    overrides = (
        *use("dataset", f"{__name__}.images"),
        *use("model", f"{__name__}.model", f"kind={name}"),
        *use(
            "optimizer", f"torch.optim.{optimizer}", *(f"{key}={value}" for key, value in arguments.items())
        ),
        *("scheduler=constant", "lr=0.02", "shuffle=false", "batch=4", "epochs=2", f"device={device}"),
        f"clip={clip or 'null'}",
    )
    plain, fast = train(*overrides, "engine=plain"), train(*overrides, "speedups.channels_last=true")
    for trained in (plain, fast):
        torch.testing.assert_close(trained.weights, expected, rtol=1e-3, atol=1e-4)
    assert fast.metrics.val_loss == pytest.approx(plain.metrics.val_loss, rel=1e-3)
    return fast.result.applied


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.mark.parametrize("name", MODELS)
def test_unusual_models(train, device, name):
    sparse = name in ("sparse_module", "sparse_function")
    optimizer = ("SGD", {"momentum": 0.9}, 0.5) if sparse else ("AdamW", {"eps": 0.001})
    applied = assert_both_engines_agree(train, device, name, *optimizer)
    assert ("sparse gradients" in applied.speedups_left_out.get("fused_optimizer", "")) == sparse
    if name in ("tied", "norms", "recurrent"):  # Nothing is given up without need.
        assert applied.speedups["channels_last"]
        assert applied.speedups["fused_optimizer"]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_torchs_optimizers(train, device, optimizer):
    assert_both_engines_agree(train, device, "unused_weight", optimizer, OPTIMIZERS[optimizer])
