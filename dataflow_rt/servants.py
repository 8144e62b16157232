"""Python processes that call functions for this one.

They are not multiprocessing's, which either fork, and so are unsafe beside threads and CUDA, or import the
user's script again.
"""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import weakref
from collections.abc import Callable, Mapping
from subprocess import PIPE
from typing import Any, TypeVar

from dataflow_rt.errors import Error

T = TypeVar("T")

_PIPE_BYTES = 1 << 18
# Many start at once, and each works on one core. Memory that glibc gave back would be faulted in again.
_LEAN = {
    "OPENBLAS_NUM_THREADS": "1",
    "MALLOC_MMAP_THRESHOLD_": "33554432",
    "MALLOC_TRIM_THRESHOLD_": "67108864",
}


class ServantDied(Error):
    """The process ended in the middle of a call."""


class Servant:
    """For one caller at a time. After an interrupt, close it: its late reply would be taken for the next."""

    def __init__(self, environment: Mapping[str, str] = os.environ) -> None:
        # -P and this path make it import the very package that is running here.
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"]
        self._process: Any = subprocess.Popen(
            command, stdin=PIPE, stdout=PIPE, env={**environment, "PYTHONPATH": path}, pipesize=_PIPE_BYTES
        )
        self.close = weakref.finalize(self, _end, self._process, os.getpid())

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        try:
            pickle.dump((function, arguments), self._process.stdin, pickle.HIGHEST_PROTOCOL)
            self._process.stdin.flush()
            succeeded, outcome = pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError) as cause:
            raise ServantDied(f"the process that runs {function.__qualname__} has ended") from cause
        if succeeded:
            return outcome
        raise outcome


def _end(process: Any, owner: int) -> None:
    if os.getpid() == owner:  # A forked child leaves its parent's alone.
        process.kill()
        process.communicate()


def serve() -> None:
    """Answer each call on standard input, until that ends."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    replies, sys.stdout = sys.stdout.buffer, sys.stderr
    while True:
        try:
            function, arguments = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        try:
            reply = True, function(*arguments)
        except Exception as cause:
            reply = False, cause
        pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()


class Servants:
    """As many as there are calls at once. They end with this object."""

    def __init__(self) -> None:
        self._idle: list[Servant] = []

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        try:
            servant = self._idle.pop()
        except IndexError:
            servant = Servant({**os.environ, **_LEAN})
        result = servant.call(function, *arguments)
        self._idle.append(servant)
        return result

    def close(self) -> None:
        self._idle.clear()
