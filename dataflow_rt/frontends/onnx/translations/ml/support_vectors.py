"""Support vector machines, with the meaning that libsvm gives their attributes."""

from __future__ import annotations

import numpy as np

from dataflow_rt.frontends.onnx.node import Node, Translated, translates
from dataflow_rt.frontends.onnx.translations.ml.estimator import (
    FLOAT,
    choice,
    feature_rows,
    listed_labels,
    numbers,
    transformed,
)
from dataflow_rt.ir.graph import Operand

# Distances come from differences of squares, which would cancel in float32.
_DOUBLE = np.dtype(np.float64)
_LEAST_PROBABILITY = 1e-7


def _decisions(node: Node, vectors: np.ndarray, weights: np.ndarray) -> Operand:
    """The kernel of each row with each vector, summed by each column of `weights`."""
    kind = choice(node, "kernel_type", ("LINEAR", "POLY", "RBF", "SIGMOID"), "LINEAR")
    gamma, offset, degree = numbers(node, "kernel_params", default=(0, 0, 0)).tolist()
    x = feature_rows(node, _DOUBLE)
    kernel = node.op("MatMul", x, vectors.T)
    if kind == "RBF":
        squares = node.op("Add", node.op("ReduceSumSquare", x, [1]), (vectors**2).sum(axis=1))
        kernel = node.op("Exp", node.op("Mul", node.op("Sub", node.op("Mul", kernel, 2), squares), gamma))
    elif kind != "LINEAR":
        kernel = node.op("Add", node.op("Mul", kernel, gamma), offset)
        kernel = node.op("Pow", kernel, degree) if kind == "POLY" else node.op("Tanh", kernel)
    return node.op("Cast", node.op("Gemm", kernel, weights, numbers(node, "rho", _DOUBLE)), to=FLOAT)


def _support_vectors(node: Node, count: int) -> np.ndarray:
    if count < 1:
        raise ValueError("it has no support vectors; export it as a linear model")
    return numbers(node, "support_vectors", _DOUBLE).reshape(count, -1)


@translates("ai.onnx.ml.SVMRegressor")
def regressor(node: Node) -> Translated:
    vectors = _support_vectors(node, node.attributes.get("n_supports", 0))
    y = _decisions(node, vectors, numbers(node, "coefficients", _DOUBLE)[:, None])
    if node.attributes.get("one_class"):
        y = node.op("Where", node.op("Greater", y, 0), np.float32(1), np.float32(-1))
    return transformed(node, y)


@translates("ai.onnx.ml.SVMClassifier")
def classifier(node: Node) -> Translated:
    """Each pair of classes has a decision, which is a vote for the first if it is positive."""
    labels, counts = listed_labels(node, "classlabels"), numbers(node, "vectors_per_class", np.int64)
    vectors = _support_vectors(node, counts.sum())
    if len(counts) != len(labels) or len(numbers(node, "rho")) != len(labels) * (len(labels) - 1) // 2:
        raise ValueError("it needs a count of vectors for each class, and a rho for each pair of classes")
    coefficients = numbers(node, "coefficients", _DOUBLE).reshape(len(labels) - 1, len(vectors))
    first, second = np.triu_indices(len(labels), 1)
    owners = np.repeat(np.arange(len(labels)), counts)[:, None]
    weights = coefficients[second - 1].T * (owners == first) + coefficients[first].T * (owners == second)
    scores = _decisions(node, vectors, weights)

    wins, ballots = node.op("Cast", node.op("Greater", scores, 0), to=FLOAT), np.eye(len(labels), dtype=FLOAT)
    votes = node.op("Gemm", wins, ballots[first] - ballots[second], ballots[second].sum(axis=0))
    if node.attributes.get("prob_a"):
        logits = node.op("Sub", node.op("Mul", scores, -numbers(node, "prob_a")), numbers(node, "prob_b"))
        pairwise = node.op("Clip", node.op("Sigmoid", logits), _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
        scores = node.op("CouplePairs", pairwise, classes=len(labels))
    elif len(labels) == 2:
        scores = node.op("Concat", node.op("Neg", scores), scores, axis=1)
    return node.op("Gather", labels, node.op("ArgMax", votes, axis=1, keepdims=0)), transformed(node, scores)
