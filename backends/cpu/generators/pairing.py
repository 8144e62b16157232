"""Which weights take the paired product of kernels/paired.py, and how they are packed for it."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from dataflow_rt.backends.cpu.host import LANES, round_up
from dataflow_rt.backends.cpu.native.layout import MOST_THIRD, PAIRED_PANEL, paired_blocks
from dataflow_rt.ir.graph import Graph, Operation

# Below these, preparing the rows and finishing the tiles cost more than pairing saves.
LEAST_DEPTH = 64
LEAST_COLUMNS = 96


def mark_dense_weights(graph: Graph) -> Graph:
    """Set `dense_weights` where it holds. It is decided once, so that binding never reads the weights."""
    operations = [
        replace(operation, attributes={**operation.attributes, "dense_weights": True})
        if _has_dense_weights(operation)
        else operation
        for operation in graph.operations
    ]
    return replace(graph, operations=tuple(operations))


def _has_dense_weights(operation: Operation) -> bool:
    """A pair's rounding error does not vanish with its weights. So where zeros are meant to keep inputs
    out of a result, as in a mask or a bank of filters, only the plain product will do."""
    weights = operation.operands[1].type.value if "dense_weights" in operation.attributes else None
    if weights is None or weights.dtype != np.float32 or weights.size < LEAST_DEPTH * LEAST_COLUMNS:
        return False
    if operation.type == "FusedConv":
        if operation.attributes["conv"]["group"] != 1:
            return False
        weights = weights.reshape(len(weights), -1).T
    sizes = np.abs(weights)
    if not sizes.max() < 1e30:
        return False
    rows, columns = _balance(sizes)
    sizes /= np.where(columns, columns, 1)
    tiny = np.count_nonzero(sizes < rows[:, None] / 1024, axis=0)[columns > 0]
    return bool(tiny.size and tiny.mean() < 0.01 * len(rows) and tiny.max() < 0.1 * len(rows))


def _balance(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Powers of two for rows and columns, whose products are about the weights' sizes; 0 for zeros."""
    depth, width = sizes.shape
    rows = _nearest_power(sizes @ _inverse(np.ones(depth, np.float32) @ sizes / depth) / width)
    return rows, _nearest_power(_inverse(rows) @ sizes / depth)


def _inverse(values: np.ndarray) -> np.ndarray:
    return np.where(values, 1 / np.maximum(values, 2.0**-100), 0)


def _nearest_power(values: np.ndarray) -> np.ndarray:
    exponents = np.frexp(np.maximum(values, 2.0**-100) * np.float32(0.85))[1]
    return np.where(values, np.ldexp(np.float32(1), exponents), 0)


def paired_size(depth: int, columns: int) -> int:
    blocks, third = paired_blocks(depth)
    return blocks * (2 + 3 * third) * round_up(columns, LANES) + blocks * 3 * MOST_THIRD


def pack_paired(matrix: np.ndarray, target: np.ndarray) -> None:
    depth, width = matrix.shape
    blocks, third = paired_blocks(depth)
    rows, columns = _balance(np.abs(matrix))
    # With mixed signs the pairs' products cancel, even for inputs that are all positive.
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), depth)
    row_factors, column_factors = _inverse(rows) * signs, _inverse(columns)
    pitch, height = round_up(width, LANES), 2 + 3 * third
    balance = np.pad(rows * signs, (0, blocks * 3 * third - depth)).reshape(-1, third)
    target[blocks * height * pitch :] = np.pad(balance, [(0, 0), (0, MOST_THIRD - third)]).ravel()
    for index in range(blocks):
        taken = slice(3 * third * index, 3 * third * (index + 1))
        block = np.zeros((height, pitch), np.float32)
        balanced = block[2 : 2 + len(rows[taken]), :width]
        np.multiply(matrix[taken], column_factors, out=balanced)
        balanced *= row_factors[taken, None]
        thirds = block[2:].reshape(3, third, pitch)
        block[0] = -np.einsum("kn,kn->n", thirds[0], thirds[1])
        block[1, :width] = columns
        order = [0, 1, *(2 + np.arange(3 * third).reshape(3, third).T.ravel())]
        panels = target[index * height * pitch :]
        for column in range(0, pitch, PAIRED_PANEL):
            panel = block[order, column : column + PAIRED_PANEL]
            panels[column * height :][: panel.size] = panel.ravel()
