"""Export one benchmark model from PyTorch to ONNX. `Model.path` runs this on first use."""

import argparse
from pathlib import Path
from typing import Any

import torch

from benchmarks import networks
from benchmarks.models import Model, model_named

# The axes that follow a model's size, by the first part of an input's or output's name.
_SIZED_AXES = {
    "pixel_values": {2: "height", 3: "width"},
    "input_values": {1: "samples"},
    "input_ids": {1: "length"},
    "token_type_ids": {1: "length"},
    "position_ids": {1: "length"},
    "attention_mask": {1: "length"},
    "past_key_values": {2: "past_length"},
}


def _dynamic_axes(model: Model, names: list[str]) -> dict[str, dict[int, str]]:
    sized = _SIZED_AXES if model.resizable else {}
    axes = {name: {0: "batch", **sized.get(name.partition(".")[0], {})} for name in names}
    if any(name.startswith("past_key_values") for name in names):
        axes["attention_mask"][1] = "total_length"
    return axes


def export(model: Model, path: Path, *, random_weights: bool = False) -> None:
    module = networks.build(model, random_weights=random_weights)
    # An exporter takes a dimension of 1 for a constant, and may drop a mask that hides nothing.
    inputs = model.inputs(batch=2, size=max(model.size, 3), varied_masks=True)
    arguments = tuple(torch.from_numpy(array) for array in inputs.values())
    axes, outputs = _dynamic_axes(model, list(inputs)), list(module.network.outputs)
    # Inception keeps its batch norms, so that one model leaves their folding to the runtime.
    fold = model.network != "inception"
    options: dict[str, Any]
    if model.dynamo:
        options = {"dynamic_shapes": (tuple(axes.values()),), "optimize": fold, "external_data": False}
    else:
        axes |= {name: {0: "batch"} for name in outputs}
        options = {"dynamic_axes": axes, "do_constant_folding": fold, "opset_version": 17}
    with torch.no_grad():
        torch.onnx.export(
            module,
            arguments,
            path,
            input_names=list(inputs),
            output_names=outputs,
            dynamo=model.dynamo,
            **options,
        )
    if model.quantised:
        _quantise(path)


def _quantise(path: Path) -> None:
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(path, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=model_named)
    parser.add_argument("path", type=Path)
    parser.add_argument("--random-weights", action="store_true", help="use no network")
    options = parser.parse_args()
    export(options.model, options.path, random_weights=options.random_weights)


if __name__ == "__main__":
    main()
