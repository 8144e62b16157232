"""An inference runtime that runs ONNX, TFLite and circle models as Dask task graphs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dataflow_rt.errors import (
    DivergenceError,
    Error,
    ExecutionError,
    InputError,
    MemoryLimitError,
    ModelError,
)

if TYPE_CHECKING:
    from dataflow_rt import onnx_backend
    from dataflow_rt.batch.job import run_batch
    from dataflow_rt.batch.predict import predict
    from dataflow_rt.frontends.loading import load
    from dataflow_rt.ir.builder import GraphBuilder
    from dataflow_rt.ir.graph import Graph
    from dataflow_rt.lowering.placement import Placement
    from dataflow_rt.ops.custom import register_operator
    from dataflow_rt.runtime.compiler import compile
    from dataflow_rt.runtime.model import CompiledModel
    from dataflow_rt.training.trainer import Trainer

__version__ = "0.1.0"

__all__ = [
    "CompiledModel",
    "DivergenceError",
    "Error",
    "ExecutionError",
    "Graph",
    "GraphBuilder",
    "InputError",
    "MemoryLimitError",
    "ModelError",
    "Placement",
    "Trainer",
    "compile",
    "load",
    "onnx_backend",
    "predict",
    "register_operator",
    "run_batch",
]

# Imported on first use, so that `import dataflow_rt` and `--help` stay quick.
_HOME_OF = {
    "CompiledModel": "runtime.model",
    "Graph": "ir.graph",
    "GraphBuilder": "ir.builder",
    "Placement": "lowering.placement",
    "Trainer": "training.trainer",
    "compile": "runtime.compiler",
    "load": "frontends.loading",
    "predict": "batch.predict",
    "register_operator": "ops.custom",
    "run_batch": "batch.job",
}


def __getattr__(name: str) -> Any:
    if name == "onnx_backend":
        return import_module(f"{__name__}.{name}")
    if name not in _HOME_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOME_OF[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
