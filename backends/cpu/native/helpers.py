"""The threads that join in scripts, which all models share.

Helpers are plain Python threads that enter native code for a whole script. So concurrent calls and forks
are safe, which Numba's own threading layers are not. After a script a helper lingers there for a moment,
where the next can reach it with no system call and no fight for the interpreter lock.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache
from queue import SimpleQueue
from threading import Lock, Thread, get_native_id
from typing import Any

from dataflow_rt.backends.cpu.kernels import load_kernel
from dataflow_rt.backends.cpu.native.affinity import bar_from, current_core
from dataflow_rt.backends.cpu.native.layout import LINE, MAIL, Helper
from dataflow_rt.scheduler.forking import ForkAware


@cache
def script_routine(name: str, keeps_lock: bool = False) -> Callable[..., None]:
    return load_kernel(f"script.{name}").as_function(keeps_lock)


class _Mailbox:
    def __init__(self) -> None:
        self.fields = (ctypes.c_int64 * LINE)()
        self.address = ctypes.addressof(self.fields)
        self.alive: Any = None


class _Helpers(ForkAware):
    def renew(self) -> None:
        self._requests: SimpleQueue[tuple[tuple[int, ...], Any]] = SimpleQueue()
        self._mailboxes: list[_Mailbox] = []
        self._asleep_on_core: dict[int, int] = {}
        self._lock = Lock()

    def start(self, count: int) -> None:
        if len(self._mailboxes) >= count:
            return
        with self._lock:
            while len(self._mailboxes) < count:
                self._call_helper = script_routine("call_helper", keeps_lock=True)
                arguments = (script_routine("run_and_linger"), mailbox := _Mailbox())
                Thread(target=self._serve, args=arguments, name="dataflow-rt-helper", daemon=True).start()
                self._mailboxes.append(mailbox)

    def summon(self, call: tuple[int, ...], lanes: int, alive: Any) -> None:
        """Ask for a helper on each lane but 0. `alive` holds what one reads if it comes too late."""
        lane = 1
        with self._lock:
            for mailbox in self._mailboxes:
                if lane < lanes and (fields := mailbox.fields)[0] == Helper.LINGERING:
                    mailbox.alive, fields[MAIL : MAIL + len(call) + 1] = alive, [*call, lane]
                    self._call_helper(mailbox.address)
                    lane += fields[0] == Helper.CALLED
        if lane < lanes and current_core and (helper := self._asleep_on_core.pop(current_core(), None)):
            bar_from(helper, [current_core()])
        for unserved in range(lane, lanes):
            self._requests.put(((*call, unserved), alive))

    def _serve(self, run_and_linger: Callable[..., None], mailbox: _Mailbox) -> None:
        helper = get_native_id()
        while True:
            request = self._requests.get()
            # With more requests waiting than helpers to take them, it comes straight back.
            lingers = self._requests.qsize() < len(self._mailboxes)
            run_and_linger(*request[0], mailbox.address if lingers else 0)
            del request
            if current_core:
                self._asleep_on_core[current_core()] = helper


HELPERS = _Helpers()
