"""A loop of nothing but fused multiply-adds, to measure what the cores can do."""

from __future__ import annotations

from dataflow_rt.backends.cpu.native.simd import fma, load, store
from dataflow_rt.native.compiler import Floats, kernel


@kernel
def spin(first: int, last: int, scratch: Floats, rounds: int) -> None:
    """Twelve independent chains, which is enough to hide their latency."""
    x = load(scratch)
    a, b, c, d, e, f = x, x + 1, x + 2, x + 3, x + 4, x + 5
    g, h, i, j, k, m = x + 6, x + 7, x + 8, x + 9, x + 10, x + 11
    for _ in range((last - first) * rounds):
        a, b, c, d, e, f = fma(x, x, a), fma(x, x, b), fma(x, x, c), fma(x, x, d), fma(x, x, e), fma(x, x, f)
        g, h, i, j, k, m = fma(x, x, g), fma(x, x, h), fma(x, x, i), fma(x, x, j), fma(x, x, k), fma(x, x, m)
    store(scratch, (a + b + c + d + e + f + g + h + i + j + k + m) * x)
