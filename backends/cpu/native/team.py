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
from threading import Lock, Thread, get_native_id
from typing import Any

from dataflow_rt.backends.cpu.native.affinity import bar_from, current_core, move_off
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
        self._last_on_core: dict[int, int] = {}
        self._lock = Lock()

    def ensure(self, count: int) -> None:
        if self._started < count:
            with self._lock:
                while self._started < count:
                    Thread(target=self._serve, name="dataflow-rt-helper", daemon=True).start()
                    self._started += 1

    def keep_off_this_core(self) -> None:
        if current_core and (helper := self._last_on_core.pop(core := current_core(), None)):
            bar_from(helper, [core])

    def request(self, arguments: tuple[int, ...], alive: Any) -> None:
        """`alive` holds what a helper still reads if it comes when the call is over."""
        self._requests.put((arguments, alive))

    def _serve(self) -> None:
        helper = get_native_id()
        while True:
            request = self._requests.get()
            script_runner()(*request[0])
            del request
            if current_core:
                self._last_on_core[current_core()] = helper


_HELPERS = _Helpers()


class Team(ForkAware):
    """One model's share of the machine."""

    def __init__(self, cores: int) -> None:
        self._cores = cores
        super().__init__()

    def renew(self) -> None:
        self._busy = ctypes.c_int64()
        self._taken: set[int] = set()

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
        core = self._take_core()
        try:
            if lanes > 1:
                _HELPERS.ensure(self._cores - 1)
                _HELPERS.keep_off_this_core()
            for lane in range(1, lanes):
                _HELPERS.request((*call, lane), (script, state, busy))
        finally:
            # Even after Ctrl-C: a helper must not still be at work when the arena goes to another call.
            runner(*call, 0)
            self._taken.discard(core)

    def _take_core(self) -> int:
        """One where no other task of the model began."""
        if current_core is None:
            return 0
        if self._busy.value and current_core() in self._taken:
            move_off(list(self._taken))
        self._taken.add(core := current_core())
        return core
