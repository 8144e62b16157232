"""Divides a call into parts: how many rows each takes, on how many cores, and how it is cut into tasks.

Without a limit the backend's slices stand. Under one, slices are halved until every lane has room for
one; failing that fewer run at once; failing that kernels get one core, and so scratch for one.

A decoder's call that is not sliced runs in stages at first, since its shape may never come again.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from dataflow_rt.errors import MemoryLimitError
from dataflow_rt.ir.types import Array
from dataflow_rt.lowering.binding import Binding, Signature, input_types
from dataflow_rt.lowering.costs import measure_workload
from dataflow_rt.lowering.program import Program
from dataflow_rt.lowering.specialize import specialize, with_sizes
from dataflow_rt.lowering.staged_run import StagedRun
from dataflow_rt.lowering.stages import Stages, cut_into_stages
from dataflow_rt.passes.rows import RowAxes
from dataflow_rt.runtime.footprint import held_bytes, peak_bytes
from dataflow_rt.runtime.slicing import batch_size, even_slices, with_batch_size
from dataflow_rt.scheduler.budget import Budget
from dataflow_rt.scheduler.memory import HOST
from dataflow_rt.sizes import format_size

# What `Program.binding` takes: the inputs' shapes, how to cut the graph, and for how many cores.
BindingKey = tuple[Signature, str, int]
Run = Callable[[Sequence[Array]], list[Array]]

# Branches run side by side only while they take at most this multiple of one task's memory, or add little.
_MOST_GROWTH = 1.5
_LITTLE_BYTES = 1 << 20


@dataclass(frozen=True, eq=False)
class Part:
    """The tasks for some rows of a call, or for all of it where `rows` is None."""

    rows: range | None
    key: BindingKey
    bind: Callable[[], Binding]
    run: Run | None
    """Runs all of it on the calling thread, where it is one task or has to be."""

    @property
    def binding(self) -> Binding:
        """A part that runs in stages is bound as a whole only when this is asked for."""
        return self.bind()


class _Split(NamedTuple):
    """Slices (none if the call stays whole), the cores for each, and how many there are lanes for."""

    slices: Sequence[range]
    cores: int
    at_once: int


@dataclass(frozen=True)
class Divider:
    program: Program
    row_axes: RowAxes | None
    granularity: str
    lanes: int

    def divide(self, signature: Signature) -> tuple[Part, ...]:
        batch = batch_size(self.row_axes, signature) if self.row_axes else 1
        most_rows = batch if batch < 2 or self.granularity == "op" else self._preferred_rows(signature)
        if self.program.budget is None:
            split = self._split(batch, most_rows)
        else:
            split = self._within(self.program.budget.limit, signature, batch, most_rows)
        if not split.slices:
            return (self._in_stages(signature, split.cores) or self._part(signature, split.cores),)
        by_size = self._part_for_each_size(signature, split)
        return tuple(replace(by_size[len(rows)], rows=rows) for rows in split.slices)

    @property
    def _stages(self) -> Stages | None:
        """Values between stages are host arrays, and no plan counts them."""
        backend, *others = self.program.backends.values()
        if others or backend.memory is not HOST or self.program.budget or self.granularity == "op":
            return None
        return self.program.cached("stages", None, partial(cut_into_stages, self.program.graph))

    def _in_stages(self, signature: Signature, cores: int) -> Part | None:
        """Not for a model's first shape, which is often its only one."""
        if not self.program.has_bindings or (stages := self._stages) is None:
            return None
        # Weakly, since the program keeps its parts, and a model that is dropped should be freed at once.
        run = StagedRun(weakref.proxy(self.program), stages, signature, cores)
        return Part(None, (signature, "whole", cores), run.whole, run)

    def _preferred_rows(self, signature: Signature) -> int:
        graph, one_row = self.program.graph, self._with_rows(signature, 1)
        if stages := self._stages:
            sizes = stages.rounded(graph.named_sizes(entry and entry[1] for entry in one_row))
            key: Hashable = tuple(sizes.values())
            concrete = partial(with_sizes, graph, sizes)
        else:
            key, concrete = one_row, partial(specialize, graph, input_types(graph, one_row))
        workload = self.program.cached("workload", key, lambda: measure_workload(concrete()))
        return next(iter(self.program.backends.values())).slice_rows(workload)

    def _split(self, batch: int, most_rows: int) -> _Split:
        slices = even_slices(batch, most_rows, self.lanes) if batch > most_rows else []
        at_once = min(self.lanes, len(slices) or 1)
        return _Split(slices, self.program.threads // at_once, at_once)

    def _ever_smaller(self, batch: int, most_rows: int) -> Iterator[_Split]:
        """They do not depend on the limit, so the least that a refusal names is sure to do."""
        while True:
            yield (split := self._split(batch, most_rows))
            rows = max(map(len, split.slices), default=batch)
            if rows <= 1:
                break
            most_rows = -(-rows // 2)
        if split.cores > 1:
            yield split._replace(cores=1)

    def _within(self, limit: int, signature: Signature, batch: int, most_rows: int) -> _Split:
        preferred = self._split(batch, most_rows)
        if self.lanes > 1 and any(map(runs_alone, self._bindings(signature, preferred))):
            return replace(self, lanes=1)._within(limit, signature, batch, most_rows)
        tried = []
        for split in self._ever_smaller(batch, most_rows):
            tried.append((self._need(signature, split), split))
            if tried[-1][0] * split.at_once <= limit:
                return split
        least = min(need for need, _ in tried)
        if least > limit:
            raise self._refusal(limit, least, signature)
        split = next(split for need, split in tried if limit // need == limit // least)
        # The lanes that have no room lend their cores to the rest, if the scratch for that fits.
        wider = split._replace(cores=max(split.cores, self.program.threads // (limit // least)))
        return wider if self._need(signature, wider) * (limit // least) <= limit else split

    def _need(self, signature: Signature, split: _Split) -> int:
        return max(map(peak_bytes, self._bindings(signature, split)))

    def _bindings(self, signature: Signature, split: _Split) -> list[Binding]:
        if not split.slices:
            return [self._part(signature, split.cores).binding]
        return [part.binding for part in self._part_for_each_size(signature, split).values()]

    def _part_for_each_size(self, signature: Signature, split: _Split) -> dict[int, Part]:
        sizes = sorted(set(map(len, split.slices)))
        return {size: self._part(self._with_rows(signature, size), split.cores) for size in sizes}

    def _part(self, signature: Signature, cores: int) -> Part:
        budget = self.program.budget
        cut = "op" if self.granularity == "op" else "branches" if self.lanes > 1 and not budget else "whole"
        binding = self.program.binding(signature, cut, cores)
        if cut == "branches" and len(binding.tasks) > 1:
            whole = self.program.binding(signature, "whole", cores)
            most = max(_MOST_GROWTH * peak_bytes(whole), peak_bytes(whole) + _LITTLE_BYTES)
            if len(whole.tasks) == 1 and peak_bytes(binding, cores) > most:
                cut, binding = "whole", whole
        return Part(None, (signature, cut, cores), lambda: binding, as_one_task(binding, budget))

    def _with_rows(self, signature: Signature, rows: int) -> Signature:
        assert self.row_axes is not None
        return with_batch_size(self.row_axes, signature, rows)

    def _refusal(self, limit: int, least: int, signature: Signature) -> MemoryLimitError:
        inputs = zip(self.program.graph.inputs, signature, strict=True)
        shapes = ", ".join(f"{operand.name!r} {list(entry[1])}" for operand, entry in inputs if entry)
        how = "even one row at a time" if self.row_axes else "since this model cannot be run in slices"
        return MemoryLimitError(
            f"memory_limit is too small: it must be at least {least} bytes ({format_size(least)}), {how}, "
            f"and is {limit}; raise it, or use smaller inputs than {shapes or 'these'}",
            least,
        )


def as_one_task(binding: Binding, budget: Budget | None) -> Run | None:
    if budget and runs_alone(binding):
        return partial(_run_alone, budget, binding, max(held_bytes(binding)))
    return binding.run_in_order if len(binding.tasks) == 1 else None


def runs_alone(binding: Binding) -> bool:
    """Whether it takes memory beside one arena, and so runs with nothing else under a limit."""
    return len(binding.tasks) > 1 or any(
        operation.subgraphs or not operation.is_static for operation in binding.graph.operations
    )


def _run_alone(budget: Budget, binding: Binding, held: int, inputs: Sequence[Array]) -> list[Array]:
    with budget.alone(held):
        return binding.run_in_order(inputs)
