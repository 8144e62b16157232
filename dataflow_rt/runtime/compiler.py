"""`compile`: from a model to something that runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dataflow_rt.frontends.loading import load
from dataflow_rt.lowering.artifact import store_artifact
from dataflow_rt.lowering.backend import create_backend
from dataflow_rt.lowering.lower import lower
from dataflow_rt.options import Options
from dataflow_rt.runtime.engine import Engine
from dataflow_rt.runtime.model import CompiledModel


def compile(
    source: Any,
    backend: str | Sequence[str] = "cpu",
    executor: str = "parallel",
    granularity: str = "auto",
    threads: int | None = None,
    precision: str = "float32",
    memory_limit: int | str | None = None,
    *,
    poison: bool = False,
) -> CompiledModel:
    """Compile a graph, or anything that `load` takes.

    `poison` overwrites each tensor as it is released, which shows a kernel that reads what it should not.
    """
    names = (backend,) if isinstance(backend, str) else tuple(backend)
    options = Options(names, executor, granularity, threads, precision, None, poison)
    backends = {name: create_backend(name, options) for name in names}
    folder = store_artifact(lower(load(source), backends, options))
    return CompiledModel(Engine(folder, options))
