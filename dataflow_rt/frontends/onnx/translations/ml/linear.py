"""Linear regression and classification."""

from __future__ import annotations

from dataflow_rt.frontends.onnx.node import Node, Translated, translates
from dataflow_rt.frontends.onnx.translations.ml.estimator import (
    classified,
    feature_rows,
    listed_labels,
    numbers,
    transformed,
)
from dataflow_rt.ir.graph import Operand


def _linear_scores(node: Node, count: int) -> Operand:
    weights = numbers(node, "coefficients").reshape(count, -1).T
    return node.op("Gemm", feature_rows(node), weights, numbers(node, "intercepts", default=0))


@translates("ai.onnx.ml.LinearRegressor")
def linear_regressor(node: Node) -> Translated:
    return transformed(node, _linear_scores(node, node.attributes.get("targets", 1)))


@translates("ai.onnx.ml.LinearClassifier")
def linear_classifier(node: Node) -> Translated:
    labels = listed_labels(node, "classlabels")
    return classified(node, _linear_scores(node, len(numbers(node, "intercepts")) or len(labels)), labels)
