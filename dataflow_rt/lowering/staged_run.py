"""Runs a new shape stage by stage. A stage whose own shapes have been seen keeps the binding that it had."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import count

import numpy as np

from dataflow_rt.errors import Error
from dataflow_rt.ir.interpreter import interpret
from dataflow_rt.ir.types import Array, TensorType
from dataflow_rt.lowering.binding import Binding, Signature, bind_concrete
from dataflow_rt.lowering.program import Program
from dataflow_rt.lowering.specialize import specialize
from dataflow_rt.lowering.stages import Stage, Stages
from dataflow_rt.scheduler.tensors import axis_order

# By then, going from stage to stage has taken about as long as binding the whole does.
STAGED_CALLS = 8

# A value's dtype, shape and strides. The model's inputs have none, since they are taken as plain.
_Form = tuple[np.dtype, tuple[int, ...], tuple[int, ...] | None]


class StagedRun:
    """The calls of one shape, for a program of one backend on the host. If they go on, it is bound whole."""

    def __init__(self, program: Program, stages: Stages, signature: Signature, cores: int) -> None:
        self._program = program
        self._stages = stages
        self._signature = signature
        self._cores = cores
        self._calls = count()
        self._whole: Binding | None = None

    def whole(self) -> Binding:
        if self._whole is None:
            self._whole = self._program.binding(self._signature, "whole", self._cores)
        return self._whole

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        if self._whole is None and next(self._calls) < STAGED_CALLS:
            # The whole says what is wrong: a stage that layers share knows only the first one's names.
            with suppress(Error):
                return self._run_stages(inputs)
        return self.whole().run_in_order(inputs)

    def _run_stages(self, inputs: Sequence[Array]) -> list[Array]:
        graph = self._program.graph
        sizes = graph.named_sizes(value.shape for value in inputs)
        values, given = dict(zip(graph.inputs, inputs, strict=True)), set(graph.inputs)
        for stage, reads, writes, spent in self._stages.uses:
            arrays = [values[operand] for operand in reads]
            if stage.is_interpreted:
                arrays = interpret(stage.graph, arrays, sizes)
            else:
                pairs = zip(reads, arrays, strict=True)
                forms = [(x.dtype, x.shape, None if operand in given else x.strides) for operand, x in pairs]
                key = (self._cores, *forms, *[sizes[name] for name in stage.sizes])
                binding = self._program.cached(stage, key, partial(self._bind, stage, forms, sizes))
                arrays = binding.run_in_order(arrays)
            values.update(zip(writes, arrays, strict=True))
            for operand in spent:
                del values[operand]
        return [values[operand] for operand in graph.outputs]

    def _bind(self, stage: Stage, forms: Sequence[_Form], sizes: Mapping[str, int]) -> Binding:
        graph = specialize(stage.graph, [TensorType(dtype, shape) for dtype, shape, _ in forms], sizes)
        layouts = {
            operand: axis_order(shape, strides)
            for operand, (_, shape, strides) in zip(graph.inputs, forms, strict=True)
            if strides
        }
        results = [graph.outputs[position] for position in stage.results]
        return bind_concrete(self._program, graph, "whole", self._cores, layouts, results)
