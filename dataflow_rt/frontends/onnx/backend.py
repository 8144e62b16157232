"""`dfrt.compile` and `run`, behind the classes that ONNX's tools expect."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, defs, helper
from onnx.backend import base

from dataflow_rt.errors import Error, InputError, ModelError
from dataflow_rt.frontends.onnx.limits import NEWEST_OPSETS
from dataflow_rt.frontends.onnx.survey import check_supported
from dataflow_rt.runtime.compiler import compile
from dataflow_rt.runtime.model import CompiledModel

# ONNX's test runner hands its tolerances to `prepare` with the backend's own options.
_RUNNER_OPTIONS = ("rtol", "atol")


class BackendRep(base.BackendRep):
    def __init__(self, model: CompiledModel) -> None:
        self.model = model
        self._outputs = base.namedtupledict("Outputs", [output.name for output in model.outputs])

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """Inputs come by name, in the model's order, or as one array. Outputs go by name and by position."""
        results = self.model.run(_by_name([x.name for x in self.model.inputs], inputs))
        return self._outputs(*(results[output.name] for output in self.model.outputs))


class Backend(base.Backend):
    @classmethod
    def is_compatible(cls, model: ModelProto, device: str = "CPU", **_: Any) -> bool:
        try:
            check_supported(model)
        except ModelError:
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: Any, device: str = "CPU", **options: Any) -> BackendRep:
        """`options` are those of `dfrt.compile`."""
        if not cls.supports_device(device):
            raise Error(f"the device must be 'CPU', not {device!r}; choose hardware with backend=...")
        return BackendRep(compile(model, **{k: v for k, v in options.items() if k not in _RUNNER_OPTIONS}))

    @classmethod
    def run_model(cls, model: Any, inputs: Any, device: str = "CPU", **options: Any) -> tuple[Any, ...]:
        prepared = cls.prepare(model, device, **options)
        with prepared.model:
            return prepared.run(inputs)

    @classmethod
    def run_node(
        cls, node: NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **options: Any
    ) -> tuple[Any, ...]:
        """One node, at the newest opset unless `opset_version` says otherwise."""
        values = _by_name([name for name in node.input if name], inputs)
        declared = [_declaration(name, value) for name, value in values.items()]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        newest = NEWEST_OPSETS.get(node.domain, 1) if node.domain else defs.onnx_opset_version()
        opset = helper.make_opsetid(node.domain, options.pop("opset_version", newest))
        model = helper.make_model(helper.make_graph([node], "node", declared, outputs), opset_imports=[opset])
        return cls.run_model(model, values, device, **options)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Arrays come and go in the host's memory, whichever backend computes them."""
        return device.partition(":")[0] == "CPU"


def _by_name(names: Sequence[str], inputs: Any) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    values = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(values) != len(names):
        raise InputError(f"the model takes {len(names)} inputs ({', '.join(names)}), and got {len(values)}")
    return dict(zip(names, values, strict=True))


def _declaration(name: str, value: Any) -> Any:
    if isinstance(value, list) and all(isinstance(element, np.ndarray) for element in value):
        code = helper.np_dtype_to_tensor_dtype(value[0].dtype) if value else 0
        return helper.make_tensor_sequence_value_info(name, code, None)
    array = np.asarray(value)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
