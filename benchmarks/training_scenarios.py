"""What benchmarks.training runs in processes of their own. Each side imports only what it needs."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

LEARNING_RATE = 1e-4
Step = Callable[[], float]


def batch_of(size: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    return rng.standard_normal((size, 3, 224, 224), np.float32), rng.integers(0, 1000, size)


def resnet18() -> Any:
    """In plain PyTorch, so that no model library counts towards its memory. Batch norms are frozen."""
    import torch
    from torch import nn

    def layer(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Module:
        conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        return nn.Sequential(conv, nn.BatchNorm2d(outputs))

    class Block(nn.Module):
        def __init__(self, inputs: int, outputs: int):
            super().__init__()
            stride = outputs // inputs
            self.body = nn.Sequential(
                layer(inputs, outputs, 3, stride), nn.ReLU(True), layer(outputs, outputs, 3, 1)
            )
            self.shortcut = layer(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

        def forward(self, x: Any) -> Any:
            return self.body(x).add_(self.shortcut(x)).relu_()

    torch.manual_seed(0)
    widths = (64, 64, 64, 128, 128, 256, 256, 512, 512)
    stem = layer(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)
    return nn.Sequential(*stem, *map(Block, widths, widths[1:]), *head).eval()


def ours(batch: int, head_only: bool, path: str) -> Step:
    import dataflow_rt as dfrt

    trainer, (x, labels) = (
        dfrt.Trainer(path, learning_rate=LEARNING_RATE, train="13.*" if head_only else None),
        batch_of(batch),
    )
    return lambda: trainer.step({"x": x}, labels)


def pytorch(batch: int, head_only: bool, channels_last: bool) -> Step:
    import torch

    layout = torch.channels_last if channels_last else torch.contiguous_format
    module = resnet18().to(memory_format=layout)
    module[:-1].requires_grad_(not head_only)
    x, labels = map(torch.from_numpy, batch_of(batch))
    x = x.contiguous(memory_format=layout)
    optimizer = torch.optim.SGD(module.parameters(), LEARNING_RATE)

    def step() -> float:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(module(x), labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def timed_steps(side: str, count: int, *arguments: Any) -> Iterator[list[tuple[float, float]]]:
    """Each step's loss and seconds."""
    step, results = {"ours": ours, "pytorch": pytorch}[side](*arguments), []
    for _ in range(count):
        start = time.perf_counter()
        results.append((step(), time.perf_counter() - start))
    yield results
