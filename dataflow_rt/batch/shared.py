"""One object for all the tasks of a lazy collection, made where it is first needed."""

from __future__ import annotations

import uuid
from collections.abc import Callable
from threading import Lock
from typing import Any


class Shared:
    """It is one key of the graph, so each worker gets it once, and drops it after the last task."""

    def __init__(self, make: Callable[..., Any], *arguments: Any) -> None:
        self._recipe = (make, *arguments)
        self._lock = Lock()
        self._made: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Shared, self._recipe

    def get(self) -> Any:
        with self._lock:
            if self._made is None:
                self._made = self._recipe[0](*self._recipe[1:])
            return self._made


def share(make: Callable[..., Any], *arguments: Any) -> Any:
    """A delayed `Shared`, to pass to `map_blocks` or `map_partitions`."""
    import dask

    return dask.delayed(
        Shared(make, *arguments), name=f"dataflow-rt-model-{uuid.uuid4().hex}", traverse=False
    )
