"""Passes over arrays in shuffled batches. A step's number settles its rows, so a run resumes at any."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dataflow_rt.array_files import read_arrays
from dataflow_rt.errors import InputError


@dataclass(frozen=True)
class Batches:
    inputs: Mapping[str, np.ndarray]
    target: np.ndarray
    size: int
    seed: int
    drops_rest: bool
    """For a model whose batch size is fixed."""

    @property
    def per_epoch(self) -> int:
        return (math.floor if self.drops_rest else math.ceil)(len(self.target) / self.size)

    def between(self, start: int, stop: int) -> Iterator[tuple[dict[str, np.ndarray], np.ndarray]]:
        """The inputs and the target of each of these steps, which count from 0."""
        for step in range(start, stop):
            epoch, index = divmod(step, self.per_epoch)
            if step == start or not index:
                order = np.random.default_rng([self.seed, epoch]).permutation(len(self.target))
            rows = order[index * self.size :][: self.size]
            yield {name: array[rows] for name, array in self.inputs.items()}, self.target[rows]

    def identity(self) -> dict[str, Any]:
        """What must be the same for a resumed run to meet the same batches."""
        digest = hashlib.sha256()
        for array in (*(self.inputs[name] for name in sorted(self.inputs)), self.target):
            digest.update(array.ravel().view(np.uint8).data)
        return {"data": digest.hexdigest(), "batch size": self.size, "seed": self.seed}


def read_examples(path: Path, target: str) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The inputs and the target, each with one row for each example."""
    arrays = read_arrays(path)
    if target not in arrays:
        raise InputError(f"{path} has no array {target!r}; it has {list(arrays)}, so name one with --target")
    counts = {name: len(array) if array.ndim else 0 for name, array in arrays.items()}
    if len(set(counts.values())) > 1 or not counts[target]:
        raise InputError(f"each array of {path} needs one row for each example, and their rows are {counts}")
    return {name: array for name, array in arrays.items() if name != target}, arrays[target]
