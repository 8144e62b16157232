"""The machine's float32 peak, against which benchmarks state a model's share."""

from __future__ import annotations

import time

import numpy as np

from dataflow_rt.backends.cpu.host import LANES
from dataflow_rt.backends.cpu.kernels import load_kernel
from dataflow_rt.backends.cpu.native.function import Launch, NativeFunction
from dataflow_rt.backends.cpu.native.team import Team
from dataflow_rt.scheduler.tensors import Tensor

_ROUNDS = 100_000
_FLOPS_PER_ROUND = 12 * 2 * LANES


def measure_peak_gflops(threads: int) -> float:
    """The best of several short runs."""
    scratch = Tensor.contiguous("scratch", np.float32, (threads, 64))
    launch = Launch(load_kernel("peak.spin"), 64 * threads, 1.0, scratch, {"rounds": _ROUNDS})
    function = NativeFunction(Team(threads), threads, [launch], lambda _: (1, 0))
    function.prepare()
    seconds = []
    for _ in range(10):
        start = time.perf_counter()
        function.run([], [], [np.zeros(scratch.shape, np.float32)])
        seconds.append(time.perf_counter() - start)
    return launch.items * _ROUNDS * _FLOPS_PER_ROUND / min(seconds) / 1e9
