"""Numba source of the routines that prepare rows. A module is imported only to compile it.

They let go of the interpreter lock, and are quick enough for a few cores to feed a GPU.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import numpy as np

from dataflow_rt.native.loader import load


def run_routine(name: str, *arguments: int | np.ndarray) -> None:
    """`name` is "module.function" in this folder. An array, of the annotated type, goes as its address."""
    _function(name)(*[x.ctypes.data if isinstance(x, np.ndarray) else x for x in arguments])


@cache
def _function(name: str) -> Callable[..., None]:
    return load(f"{__name__}.{name}").as_function()
