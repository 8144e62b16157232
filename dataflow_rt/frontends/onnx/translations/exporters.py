"""Forms that the standard does not allow, but that exporters write and onnxruntime runs."""

from __future__ import annotations

from dataflow_rt.frontends.onnx.node import Node, Translated, translates


@translates("STFT")
def real_signal_without_its_last_axis(node: Node) -> Translated:
    signal, *others = node.inputs
    if len(signal.type.known_shape or ()) != 2:
        return node
    return node.taking(node.op("Unsqueeze", signal, [2]), *others)
