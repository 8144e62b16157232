"""Runs the compiler in a process of its own, since Numba never gives back the memory that it takes."""

from __future__ import annotations

import logging
import os
import pickle
import signal
import subprocess
import sys
import traceback
from subprocess import PIPE
from threading import RLock, Timer
from typing import Any

from dataflow_rt.errors import Error
from dataflow_rt.scheduler.forking import ForkAware

# Kernels are asked for one by one, so the process waits this long for the next.
_IDLE_SECONDS = 1.0
_COMMAND = f"from {__name__} import _COMPILER; _COMPILER.serve()"


class _Compiler(ForkAware):
    _is_the_process = False

    def renew(self) -> None:
        self._lock = RLock()
        self._process: Any = None
        self._requests = 0

    def compile(self, name: str) -> tuple[Any, ...]:
        if self._is_the_process:
            from dataflow_rt.backends.cpu.native.compiler import compile_kernel

            return tuple(compile_kernel(name))
        with self._lock:
            self._requests += 1
            try:
                reply = self._ask(name)
            except BaseException:  # Its late reply would be taken for the next one.
                self._stop(self._requests)
                raise
            timer = Timer(_IDLE_SECONDS, self._stop, [self._requests])
            timer.daemon = True
            timer.start()
        if isinstance(reply, str):
            raise Error(f"cannot compile the kernel {name}:\n{reply}")
        return reply

    def serve(self) -> None:
        """Answer each name on standard input with its code, or with the text of an error."""
        self._is_the_process = True
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        logging.disable()
        replies, sys.stdout = sys.stdout.buffer, sys.stderr
        for line in sys.stdin:
            try:
                reply: Any = self.compile(line.strip())
            except Exception:
                reply = traceback.format_exc()
            pickle.dump(reply, replies)
            replies.flush()

    def _ask(self, name: str) -> Any:
        if self._process is None:
            # -P and this path make it import the very package that is running here.
            environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
            environment["NUMBA_OPT"] = "0"  # Whole kernels are optimised once, not every helper in turn.
            environment.pop("NUMBA_DISABLE_JIT", None)
            command = [sys.executable, "-P", "-c", _COMMAND]
            self._process = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, env=environment)
        try:
            self._process.stdin.write(f"{name}\n".encode())
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError) as cause:
            raise Error(f"the process that compiles kernels ended while at work on {name}") from cause

    def _stop(self, after_request: int) -> None:
        with self._lock:
            if after_request == self._requests and self._process is not None:
                with self._process as process:
                    self._process = None
                    process.kill()


_COMPILER = _Compiler()
compile_apart = _COMPILER.compile
