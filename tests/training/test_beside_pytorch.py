"""Ten steps beside PyTorch's, from the files that it exports."""

import copy
import io
import warnings
from functools import cache

import numpy as np
import pytest

import dataflow_rt as dfrt
from tests.core.checks import normal
from tests.training.models import assert_same_weights

torch = pytest.importorskip("torch", reason="comparing with PyTorch needs torch")
nn = torch.nn


class Cnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
        )
        self.block = nn.Sequential(
            *(nn.Conv2d(16, 16, 3, padding=1, groups=16, bias=False), nn.BatchNorm2d(16), nn.ReLU6()),
            *(nn.Conv2d(16, 16, 3, padding=1), nn.Hardswish()),
        )
        self.down = nn.Sequential(nn.Conv2d(16, 24, 3, 2, 1, groups=2), nn.SiLU(), nn.AvgPool2d(2))
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(24, 5))
        for norm in self.stem[1], self.block[1]:
            norm.running_mean.normal_(0, 0.1)
            norm.running_var.uniform_(0.5, 2)

    def forward(self, x):
        x = self.stem(x)
        return self.head(self.down(x + self.block(x)))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(32, 96, bias=False), nn.Linear(32, 32)
        self.mlp = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))
        self.norm1, self.norm2 = nn.LayerNorm(32), nn.LayerNorm(32)

    def forward(self, x, mask):
        q, k, v = (part.reshape(*x.shape[:2], 4, 8).transpose(1, 2) for part in self.qkv(x).chunk(3, -1))
        attended = nn.functional.scaled_dot_product_attention(q, k, v, mask)
        x = self.norm1(x + self.out(attended.transpose(1, 2).flatten(2)))
        return self.norm2(x + self.mlp(x))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.positions = nn.Embedding(20, 32), nn.Parameter(torch.randn(16, 32))
        self.layers, self.head = nn.ModuleList([Layer(), Layer()]), nn.Linear(32, 5)

    def forward(self, ids):
        x = self.words(ids) + self.positions[: ids.shape[1]]
        for layer in self.layers:
            x = layer(x, (ids > 0)[:, None, None])
        return self.head(x[:, 0].tanh())


def images(step):
    return normal(8, 3, 24, 24, seed=step)


def texts(step):
    """Of two lengths, with padding."""
    ids = np.random.default_rng(step).integers(1, 20, (8, 9 + step % 2))
    ids[::2, -3:] = 0
    return ids


NETWORKS = {
    "cnn": (Cnn, images, {0: "batch"}),
    "transformer": (Transformer, texts, {0: "batch", 1: "length"}),
}
RECIPES = {
    "sgd": ("cross_entropy", "sgd", 0.1, {}),
    "momentum": ("mse", "sgd", 0.05, {"momentum": 0.9}),
    "adam": ("cross_entropy", "adam", 0.001, {}),
}


@cache
def exported(network):
    make, inputs, axes = NETWORKS[network]
    torch.manual_seed(0)
    module, file = make().eval(), io.BytesIO()
    options = {"input_names": ["x"], "dynamic_axes": {"x": axes}, "do_constant_folding": False}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (torch.from_numpy(inputs(0)),), file, dynamo=False, **options)
    return module, file.getvalue()


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("network", NETWORKS)
def test_ten_steps_match_pytorch(network, recipe, backend):
    module, file = exported(network)
    first, module = dict(module.named_parameters()), copy.deepcopy(module)
    loss, optimizer, rate, options = RECIPES[recipe]
    theirs = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}[optimizer](
        module.parameters(), rate, **options
    )
    criterion = nn.MSELoss() if loss == "mse" else nn.CrossEntropyLoss()
    with dfrt.Trainer(file, loss, optimizer, rate, backend=backend, **options) as trainer:
        for step in range(10):
            x = NETWORKS[network][1](step)
            target = (
                normal(8, 5, seed=step) if loss == "mse" else np.random.default_rng(step).integers(0, 5, 8)
            )
            theirs.zero_grad()
            expected = criterion(module(torch.from_numpy(x)), torch.from_numpy(target))
            expected.backward()
            theirs.step()
            assert trainer.step({"x": x}, target) == pytest.approx(expected.item(), rel=1e-4)
    weights = {name: parameter.detach().numpy() for name, parameter in module.named_parameters()}
    assert_same_weights(trainer.weights, weights, 1e-4)
    moved = [np.abs(weights[name] - parameter.detach().numpy()).max() for name, parameter in first.items()]
    assert np.median(moved) > 1e-3
