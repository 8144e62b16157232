"""Numba source of the kernels. A module is imported only to compile one that is not in the cache.

A kernel is `name(first, last, scratch, *arguments)`: serial code for a range of independent work items,
with scratch that is private to its thread. Annotations give the types; strides count elements.
Nothing in it may raise, which rules out a `range` whose step is a variable.
"""

from __future__ import annotations

from dataflow_rt.native.loader import Kernel, load


def load_kernel(name: str, *variant: int) -> Kernel:
    """`name` is "module.function" in this folder. With `variant`, that function makes the kernel."""
    return load("-".join([f"{__name__}.{name}", *map(str, variant)]))
