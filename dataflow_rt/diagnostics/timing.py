"""Latency, throughput and peak memory, as a caller of `run` sees them."""

from __future__ import annotations

import resource
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event
from time import perf_counter

_LEAST_CALLS = 3


def time_calls(call: Callable[[], object], seconds: float, callers: int) -> tuple[list[float], float]:
    """Each call's seconds, and those of all together, with several callers that each wait for their own."""
    start = perf_counter()
    stopped = Event()

    def keep_calling() -> list[float]:
        latencies: list[float] = []
        while not stopped.is_set() and (len(latencies) < _LEAST_CALLS or perf_counter() - start < seconds):
            before = perf_counter()
            call()
            latencies.append(perf_counter() - before)
        return latencies

    with ThreadPoolExecutor(callers) as pool:
        try:
            futures = [pool.submit(keep_calling) for _ in range(callers)]
            return [latency for future in futures for latency in future.result()], perf_counter() - start
        finally:
            stopped.set()


def peak_resident_bytes(process: int | str = "self") -> int:
    """Another process than this one can be named on Linux only."""
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # There, ru_maxrss starts from the parent's.
    status = Path(f"/proc/{process}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) << 10
