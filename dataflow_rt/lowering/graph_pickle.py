"""Pickles a graph with its large arrays set aside, to the same bytes in every process."""

from __future__ import annotations

import io
import pickle
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from dataflow_rt.ir.dims import Sym, renamed
from dataflow_rt.ir.graph import Graph
from dataflow_rt.scheduler.planners import aligned

# Smaller arrays stay in the pickle.
_LEAST_MAPPED_BYTES = 1024
_UNKNOWN_SIZE = re.compile(r"\?[0-9a-f]{12}")


class GraphWriter(pickle.Pickler):
    """Pickle tells equal objects apart by identity, and unknown sizes have random names. Neither is kept."""

    def __init__(self, graph: Graph) -> None:
        buffer = io.BytesIO()
        super().__init__(buffer, protocol=5)
        self._arrays: dict[int, tuple[int, np.ndarray]] = {}
        self._end = 0
        self._strings: dict[str, str] = {}
        self._sizes: dict[Sym, Any] = {}
        self._names: dict[str, str] = {}
        # In the order that they run, so that each unknown size is met alone before it is in an expression.
        self.dump((graph.inputs, graph.operations, graph))
        self.pickled = buffer.getvalue()

    def persistent_id(self, value: Any) -> Any:
        kind = type(value)
        if kind is str:
            return self._strings.setdefault(value, value)
        if kind is Sym:
            if value not in self._sizes:
                self._sizes[value] = renamed(value, self._stable_name)
            return self._sizes[value]
        if isinstance(value, np.dtype) and value.isnative and value.kind in "biufcO" and value.isbuiltin != 2:
            return value.str.encode()
        if not isinstance(value, np.ndarray) or value.dtype.hasobject or value.nbytes < _LEAST_MAPPED_BYTES:
            return None
        if id(value) not in self._arrays:
            self._arrays[id(value)] = (self._end, value)
            self._end += aligned(value.nbytes)
        return self._arrays[id(value)][0], value.dtype, value.shape

    def chunks(self) -> Iterator[Any]:
        """The arrays that were set aside, as one run of bytes."""
        for _, array in self._arrays.values():
            yield array.ravel().view(np.uint8).data
            yield bytes(aligned(array.nbytes) - array.nbytes)
        yield b"\0"  # An empty file cannot be mapped.

    def _stable_name(self, name: str) -> str:
        is_unknown = _UNKNOWN_SIZE.fullmatch(name)
        return self._names.setdefault(name, f"?{len(self._names):012x}") if is_unknown else name


def read_graph(pickled: bytes, constants: np.ndarray) -> Graph:
    """Its large arrays are views of `constants`."""
    return _GraphReader(pickled, constants).load()[-1]


class _GraphReader(pickle.Unpickler):
    def __init__(self, pickled: bytes, constants: np.ndarray) -> None:
        super().__init__(io.BytesIO(pickled))
        self._constants = constants

    def persistent_load(self, reference: Any) -> Any:
        if type(reference) is tuple:
            offset, dtype, shape = reference
            return np.ndarray(shape, dtype, self._constants, offset)
        return np.dtype(reference.decode()) if type(reference) is bytes else reference
