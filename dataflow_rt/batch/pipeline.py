"""Takes a chunk of the source's rows to a table of results, with a line for every row and in their order."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from dataflow_rt.batch.arrow import flat_array, sparse_strings
from dataflow_rt.batch.batching import Batcher
from dataflow_rt.batch.encoders import choose_encoder
from dataflow_rt.batch.encoders.base import Encoder
from dataflow_rt.batch.forward import Forward
from dataflow_rt.batch.groups import Encoded, Group
from dataflow_rt.batch.header import Header
from dataflow_rt.batch.recipe import Recipe
from dataflow_rt.batch.results import Columns, Results, choose_results
from dataflow_rt.batch.schemas import ERROR, TRUNCATED, concatenate
from dataflow_rt.errors import Error
from dataflow_rt.runtime.model import CompiledModel
from dataflow_rt.servants import Servants

# Enough to overlap copies with compute. Each more would hold an arena and captured graphs of its own.
_CALLS_ON_A_DEVICE = 3
# With this many threads decoding images, the interpreter lock is never free.
_LANES_THAT_FILL_A_PROCESS = 5


@dataclass(frozen=True)
class Plan:
    """All that a lane needs beside the model. The client makes it, so a mistake shows before any work."""

    recipe: Recipe
    encoder: Encoder
    results: Results
    empty: pa.Table
    """No rows, with the result's columns as far as they are known ahead."""

    @property
    def schema(self) -> pa.Schema:
        """The columns of a job with no rows."""
        return pa.schema([*((name, pa.string()) for name in self.recipe.keep), *self.empty.schema])

    @property
    def columns(self) -> list[str]:
        """What is read from the source."""
        return list(dict.fromkeys([*self.recipe.keep, *self.encoder.columns]))


@dataclass(frozen=True)
class Outcome:
    table: pa.Table
    nulls: np.ndarray
    """The rows that have an error because there was nothing to run."""
    seconds: float
    sent_bytes: int = 0


def make_plan(model: CompiledModel, recipe: Recipe, header: Header, folder: str = "") -> Plan:
    forward = Forward(model, recipe)
    encoder = choose_encoder(recipe, forward.layout, header, folder)
    results = choose_results(recipe, model.engine.graph, forward.slots)
    example = forward.example()
    known = [results.columns(Group(np.arange(1), example), {})] if example and not recipe.postprocess else []
    empty = assemble(known, {}, [] if encoder.truncates else None, 1).slice(0, 0)
    check_distinct([*recipe.keep, *empty.column_names])
    return Plan(recipe, encoder, results, empty)


def check_distinct(names: list[str]) -> None:
    if repeated := [name for name in names if names.count(name) > 1]:
        raise Error(f"the output would have two columns called {repeated[0]!r}; leave one out, or rename it")


class Pipeline:
    """One for each process, shared by its lanes."""

    def __init__(self, model: CompiledModel, plan: Plan) -> None:
        self._plan = plan
        self._forward = Forward(model, plan.recipe, plan.encoder.finish)
        self._batcher = Batcher(self._forward, plan.recipe.batch_size, plan.encoder.fill)
        self._wants_servants = self._forward.on_device and model.engine.threads >= _LANES_THAT_FILL_A_PROCESS
        self._servants: Servants | None = None
        self._crossing = model.engine.crossing
        self._feeders = ThreadPoolExecutor(_CALLS_ON_A_DEVICE, "dataflow-rt-feed")

    def process(self, rows: pa.RecordBatch) -> Outcome:
        began = time.perf_counter()
        parts: list[Columns] = []
        whole = Encoded()
        for start, encoded in self._encoded_windows(rows):
            for outputs in self._run(encoded):
                places, table = self._plan.results.columns(outputs, encoded.errors)
                parts.append((places + start, table))
            whole.errors.update((start + row, error) for row, error in encoded.errors.items())
            whole.nulls += [start + row for row in encoded.nulls]
            whole.truncated += [start + row for row in encoded.truncated]
        table = assemble(
            parts, whole.errors, whole.truncated if self._plan.encoder.truncates else None, len(rows)
        )
        return Outcome(table, np.array(whole.nulls, np.intp), time.perf_counter() - began)

    def stop(self) -> None:
        """Make the lanes give up their chunks, after the calls that they are in."""
        self._forward.stop()
        if self._servants:
            self._servants.close()

    def _run(self, encoded: Encoded) -> Iterable[Group]:
        outputs = self._batcher.run(encoded.groups, encoded.errors)
        if self._crossing is None:
            return outputs
        # Window by window. If lanes took turns call by call, all would finish, and then decode, at once.
        return self._feeders.submit(self._crossing.device.apart, list, outputs).result()

    def _encode(self, rows: pa.RecordBatch) -> Encoded:
        encoder = self._plan.encoder
        return encoder.encode_apart(rows, self._servants) if self._servants else encoder.encode(rows)

    def _encoded_windows(self, rows: pa.RecordBatch) -> Iterator[tuple[int, Encoded]]:
        encoder = self._plan.encoder
        row_bytes = encoder.row_bytes()
        size = self._batcher.rows_per_call(row_bytes) if row_bytes else encoder.window() or max(1, len(rows))
        starts = range(0, len(rows), size)
        if len(starts) < 2 or not self._forward.on_device:
            # On the CPU, one lane decodes while the others compute.
            yield from ((start, self._encode(rows.slice(start, size))) for start in starts)
            return
        if self._wants_servants:  # Not before now, so that a small job starts no processes.
            self._servants = self._servants or Servants()
        # A lane that waits for a GPU leaves its core free to decode the next window.
        with ThreadPoolExecutor(1, "dataflow-rt-decode") as pool:
            ahead = pool.submit(self._encode, rows.slice(0, size))
            for start in starts:
                encoded = ahead.result()
                if start + size < len(rows):
                    ahead = pool.submit(self._encode, rows.slice(start + size, size))
                yield start, encoded


def assemble(
    parts: list[Columns], errors: dict[int, str], truncated: list[int] | None, count: int
) -> pa.Table:
    """The rows in their order, with nulls for those that are in no part."""
    parts = [(places, table) for places, table in parts if len(places) and table.num_columns]
    names, columns = [], []
    if parts:
        table = concatenate([table for _, table in parts])
        places = np.concatenate([places for places, _ in parts])
        if not np.array_equal(places, np.arange(count)):
            lines = np.full(count, -1)
            lines[places] = np.arange(len(places))
            table = table.take(flat_array(np.maximum(lines, 0), valid=lines >= 0))
        names, columns = table.column_names, table.columns
    if truncated is not None:
        names, columns = [*names, TRUNCATED], [*columns, flat_array(np.isin(np.arange(count), truncated))]
    check_distinct([*names, ERROR])
    return pa.Table.from_arrays([*columns, sparse_strings(errors, count)], [*names, ERROR])
