"""Spreads a script over the cores that are idle.

Helpers are plain Python threads that enter native code once for a whole script. So concurrent calls and
forks are safe, which Numba's own threading layers are not, and a lone task uses the idle cores while
several tasks take one each.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache
from queue import SimpleQueue
from threading import Lock, Thread
from typing import Any

from dataflow_rt.backends.cpu.native.layout import LINE
from dataflow_rt.backends.cpu.native.loader import load_kernel
from dataflow_rt.scheduler.forking import ForkAware


@cache
def script_runner() -> Callable[..., None]:
    """ctypes lets go of the interpreter lock for the length of a call."""
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 7)(load_kernel("script.run").address)


class _Helpers(ForkAware):
    """The process's helper threads, which all models share."""

    def renew(self) -> None:
        self._requests: SimpleQueue[tuple[tuple[int, ...], Any]] = SimpleQueue()
        self._started = 0
        self._lock = Lock()

    def ensure(self, count: int) -> None:
        if self._started < count:
            with self._lock:
                while self._started < count:
                    Thread(
                        target=self._serve, args=[self._requests], name="dataflow-rt-helper", daemon=True
                    ).start()
                    self._started += 1

    def request(self, arguments: tuple[int, ...], alive: Any) -> None:
        """`alive` holds what a helper still reads if it comes when the call is over."""
        self._requests.put((arguments, alive))

    @staticmethod
    def _serve(requests: SimpleQueue[tuple[tuple[int, ...], Any]]) -> None:
        while True:
            request = requests.get()
            script_runner()(*request[0])
            del request


_HELPERS = _Helpers()


class Team(ForkAware):
    """One model's share of the machine."""

    def __init__(self, cores: int) -> None:
        self._cores = cores
        super().__init__()

    def renew(self) -> None:
        self._busy = ctypes.c_int64()

    def run(self, script: Any, launches: int, bases: list[Any], most_lanes: int) -> None:
        busy, runner = self._busy, script_runner()
        lanes = max(1, min(most_lanes, self._cores - busy.value))
        counters = LINE * (lanes + 1)
        state = (ctypes.c_int64 * (counters + 1 + len(bases)))()
        state[counters + 1 :] = bases
        call = (
            ctypes.addressof(script),
            launches,
            ctypes.addressof(state),
            ctypes.addressof(busy),
            self._cores,
            lanes,
        )
        try:
            for lane in range(1, lanes):
                _HELPERS.ensure(self._cores - 1)
                _HELPERS.request((*call, lane), (script, state, busy))
        finally:
            # Even after Ctrl-C: a helper must not still be at work when the arena goes to another call.
            runner(*call, 0)
