"""Runs the compiler in a process of its own, since Numba never gives back the memory that it takes."""

from __future__ import annotations

import logging
import os
import traceback
from threading import RLock, Timer
from typing import Any

from dataflow_rt.errors import Error
from dataflow_rt.scheduler.forking import ForkAware
from dataflow_rt.servants import Servant

# Kernels are asked for one by one, so the process waits this long for the next.
_IDLE_SECONDS = 1.0


class _Compiler(ForkAware):
    is_the_process = False

    def renew(self) -> None:
        self._lock = RLock()
        self._servant: Servant | None = None
        self._requests = 0

    def compile(self, name: str) -> tuple[Any, ...]:
        if self.is_the_process:  # A kernel asks for the routines that it calls.
            return _compile_here(name)
        with self._lock:
            self._requests += 1
            try:
                self._servant = self._servant or _start()
                compiled = self._servant.call(_compile_here, name)
            except BaseException:
                self._stop(self._requests)
                raise
            timer = Timer(_IDLE_SECONDS, self._stop, [self._requests])
            timer.daemon = True
            timer.start()
        return compiled

    def _stop(self, after_request: int) -> None:
        with self._lock:
            if after_request == self._requests and self._servant is not None:
                servant, self._servant = self._servant, None
                servant.close()


def _start() -> Servant:
    # Whole kernels are optimised once, not every helper in turn.
    return Servant({**os.environ, "NUMBA_OPT": "0", "NUMBA_DISABLE_JIT": "0"})


def _compile_here(name: str) -> tuple[Any, ...]:
    from dataflow_rt.native.compiler import compile_kernel

    _COMPILER.is_the_process = True
    logging.disable()
    try:
        return tuple(compile_kernel(name))
    except Exception:  # Numba's errors do not all pickle, and would be imported with Numba.
        raise Error(f"cannot compile the kernel {name}:\n{traceback.format_exc()}") from None


_COMPILER = _Compiler()
compile_apart = _COMPILER.compile
