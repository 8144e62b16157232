"""Spreads a script over the cores that are idle: a lone task uses them all, and several take one each."""

from __future__ import annotations

import ctypes
from typing import Any

from dataflow_rt.backends.cpu.native.affinity import current_core, move_off
from dataflow_rt.backends.cpu.native.helpers import HELPERS, script_routine
from dataflow_rt.backends.cpu.native.layout import LINE
from dataflow_rt.scheduler.forking import ForkAware


class Team(ForkAware):
    """One model's share of the machine."""

    def __init__(self, cores: int) -> None:
        self._cores = cores
        super().__init__()

    def renew(self) -> None:
        self._busy = ctypes.c_int64()
        self._taken: set[int] = set()

    def run(self, script: Any, launches: int, bases: list[Any], most_lanes: int) -> None:
        busy, runner = self._busy, script_routine("run")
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
                HELPERS.start(self._cores - 1)
                HELPERS.summon(call, lanes, (script, state, busy))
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
