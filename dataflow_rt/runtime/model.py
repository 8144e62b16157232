"""The object that `compile` returns."""

from __future__ import annotations

from collections.abc import Coroutine, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from threading import Lock
from typing import Any, Self

from dataflow_rt.errors import Error
from dataflow_rt.ir.types import Array
from dataflow_rt.lowering.binding import signature_of
from dataflow_rt.lowering.reference import copy_value
from dataflow_rt.runtime.engine import Engine, open_engine
from dataflow_rt.runtime.interface import TensorInfo, in_model_order
from dataflow_rt.runtime.reference import EngineReference
from dataflow_rt.runtime.report import MemoryPlan, planned_signature, report_memory
from dataflow_rt.scheduler import recycling
from dataflow_rt.scheduler.call_queue import CallQueue
from dataflow_rt.scheduler.executors import EXECUTORS
from dataflow_rt.scheduler.task_graph import DaskGraph


class CompiledModel:
    """Safe to call from many threads. Inputs are never written, and outputs belong to the caller."""

    fingerprint = ""
    """A hash of what it was compiled from, which no option and no release changes."""

    def __init__(self, engine: Engine) -> None:
        graph = engine.graph
        self.inputs = tuple(TensorInfo.of(operand.name, operand) for operand in graph.inputs)
        self.outputs = tuple(map(TensorInfo.of, graph.output_names, graph.outputs))
        self.options = engine.options
        self._engine: Engine | None = engine
        self._executor = EXECUTORS[engine.options.executor](engine.threads)
        self._queue = CallQueue(engine.lanes)

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise Error("the model is closed")
        return self._engine

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """The outputs by name, in the model's order."""
        engine = self.engine
        return self._execute(engine, converted_inputs(engine, inputs))

    def submit(self, inputs: Mapping[str, Any]) -> Future[dict[str, Array]]:
        """Start a run on a copy of the inputs. While the queue is full, this waits."""
        engine = self.engine
        return self._queue.submit_and_wait_for_room(*self._call_on_copy(engine, inputs))

    def run_async(self, inputs: Mapping[str, Any]) -> Coroutine[Any, Any, dict[str, Array]]:
        """`run` for asyncio. The inputs are copied at once, before anything is awaited."""
        return self._await_run(self._call_on_copy(self.engine, inputs))

    def task_graph(self, inputs: Mapping[str, Any]) -> tuple[DaskGraph, list[Any]]:
        """A plain Dask graph for any Dask `get`, and the keys of the outputs in the model's order."""
        engine = self.engine
        values = converted_inputs(engine, inputs)
        return engine.task_graph(engine.parts(signature_of(values)), values)

    def plan(self, shapes: Mapping[str, Sequence[int]] | None = None) -> MemoryPlan:
        """The memory that a run on inputs of these shapes takes. Fixed shapes may be left out."""
        engine = self.engine
        parts = engine.parts(planned_signature(engine.graph, shapes or {}))
        return report_memory(parts, engine.lanes, self.options.memory_limit)

    def close(self) -> None:
        """Finish what was submitted, and free the threads, arenas and weights."""
        engine, self._engine = self._engine, None
        if engine is not None:
            self._queue.close(then=lambda: self._release(engine))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _ArrivedModel, (self.engine.reference(), self.fingerprint)

    def __dask_tokenize__(self) -> tuple[str, str]:
        return self.engine.artifact.name, repr(self.options)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(f"{x.name}: {x}" for x in side) for side in (self.inputs, self.outputs))
        return f"<CompiledModel ({inputs}) -> ({outputs})>"

    def _release(self, engine: Engine) -> None:
        self._executor.close()
        engine.program.release()
        recycling.release()

    def _call_on_copy(self, engine: Engine, inputs: Mapping[str, Any]) -> tuple[Any, ...]:
        """A function and its arguments, for another thread."""
        if engine.crossing:
            return engine.crossing.call_on_copy(
                partial(self._execute, engine), converted_inputs(engine, inputs)
            )
        return self._execute, engine, copy_value(converted_inputs(engine, inputs))

    async def _await_run(self, call: tuple[Any, ...]) -> dict[str, Array]:
        import asyncio

        _ = self.engine  # The model may have been closed since.
        return await asyncio.wrap_future(self._queue.submit(*call))

    def _execute(self, engine: Engine, values: list[Array]) -> dict[str, Array]:
        parts = engine.parts(signature_of(values))
        if len(parts) == 1 and (run := parts[0].run):
            results: Sequence[Array] = run(values)
        else:
            results = self._executor.execute(*engine.task_graph(parts, values))
        return dict(zip(engine.graph.output_names, results, strict=True))


class _ArrivedModel(CompiledModel):
    """An unpickled model, which opens its engine when it is first used."""

    def __init__(self, reference: EngineReference, fingerprint: str) -> None:
        self.options, self.fingerprint = reference.options, fingerprint
        self._reference, self._opening = reference, Lock()

    def __getattr__(self, name: str) -> Any:
        # Dask probes what it carries for other attributes, on the scheduler too.
        if name in ("inputs", "outputs", "_engine", "_executor", "_queue"):
            with self._opening:
                if "_engine" not in vars(self):
                    super().__init__(open_engine(self._reference))
        return super().__getattribute__(name)

    def __reduce__(self) -> tuple[Any, ...]:
        if "_engine" in vars(self):
            self.engine.reference()  # It is stored, and offered to this process's own client.
        return _ArrivedModel, (self._reference, self.fingerprint)

    def __dask_tokenize__(self) -> tuple[str, str]:
        return self._reference.name, repr(self._reference.options)

    def __repr__(self) -> str:
        return super().__repr__() if "_engine" in vars(self) else f"<CompiledModel {self._reference.name}>"


def converted_inputs(engine: Engine, inputs: Mapping[str, Any]) -> list[Array]:
    return list(map(engine.convert_input, engine.graph.inputs, in_model_order(engine.graph, inputs)))
