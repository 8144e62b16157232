"""Writes a ResNet checkpoint of transformers as the graph that PyTorch exports, without needing PyTorch."""

from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

_EPSILON = 1e-5


class _Writer:
    def __init__(self, weights: dict[str, np.ndarray]) -> None:
        self.weights = weights
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def op(self, operator: str, *inputs: str | np.ndarray, **attributes: Any) -> str:
        name = f"{operator}{len(self.nodes)}"
        names = [x if isinstance(x, str) else f"{name}.{at}" for at, x in enumerate(inputs)]
        pairs = zip(inputs, names, strict=True)
        self.constants += [numpy_helper.from_array(x, own) for x, own in pairs if not isinstance(x, str)]
        self.nodes.append(helper.make_node(operator, names, [name], name, **attributes))
        return name

    def has(self, module: str) -> bool:
        return any(name.startswith(f"{module}.") for name in self.weights)

    def members(self, modules: str) -> list[str]:
        return list(takewhile(self.has, (f"{modules}.{index}" for index in count())))

    def filters(self, layer: str) -> np.ndarray:
        return self.weights[f"{layer}.convolution.weight"]

    def conv(self, x: str, layer: str, stride: int) -> str:
        """With its batch norm folded in."""
        parts = ("weight", "bias", "running_mean", "running_var")
        scale, bias, mean, variance = (self.weights[f"{layer}.normalization.{part}"] for part in parts)
        w, factor = self.filters(layer), scale / np.sqrt(variance + _EPSILON)
        window = {"kernel_shape": w.shape[2:], "strides": [stride] * 2, "pads": [w.shape[2] // 2] * 4}
        return self.op("Conv", x, w * factor[:, None, None, None], bias - mean * factor, **window)

    def block(self, x: str, block: str, stride: int) -> str:
        layers, y = self.members(f"{block}.layer"), x
        strided = next(layer for layer in layers if self.filters(layer).shape[2] == 3)
        for layer in layers:
            y = self.conv(y if y == x else self.op("Relu", y), layer, stride if layer == strided else 1)
        shortcut = self.conv(x, f"{block}.shortcut", stride) if self.has(f"{block}.shortcut") else x
        return self.op("Relu", self.op("Add", y, shortcut))


def write_resnet(repository: str, path: Path) -> None:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    net = _Writer(load_file(hf_hub_download(repository, "model.safetensors")))
    x = net.op("Relu", net.conv("pixel_values", "resnet.embedder.embedder", 2))
    x = net.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for depth, stage in enumerate(net.members("resnet.encoder.stages")):
        for index, block in enumerate(net.members(f"{stage}.layers")):
            x = net.block(x, block, 2 if depth and not index else 1)
    w, bias = net.weights["classifier.1.weight"], net.weights["classifier.1.bias"]
    net.op("Gemm", net.op("Flatten", net.op("GlobalAveragePool", x)), w, bias, transB=1)
    net.nodes[-1].output[0] = "logits"
    images = helper.make_tensor_value_info("pixel_values", TensorProto.FLOAT, ["batch", 3, "height", "width"])
    logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", len(bias)])
    graph = helper.make_graph(net.nodes, repository, [images], [logits], net.constants)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
