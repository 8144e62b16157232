"""Thread pools that survive Ctrl-C, and that say so when they are closed."""

from __future__ import annotations

import _thread
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any, TypeVar

from dataflow_rt.scheduler.errors import Error

T = TypeVar("T")


class Pool(ThreadPoolExecutor):
    """Submit to it through `shielded`."""

    _is_closed = False

    def submit(self, function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        try:
            return super().submit(function, *arguments, **keywords)
        except RuntimeError:
            if self._is_closed:
                raise Error("the model is closed") from None
            raise

    def close(self) -> None:
        """Finish what was submitted, and refuse more."""
        self._is_closed = True
        self.shutdown()


def shielded(function: Callable[[], T]) -> T:
    """Call a function where Ctrl-C cannot reach it: only the wait for its result is interrupted.

    Python's pools, futures and queues take their locks in Python code. An interrupt in there leaves
    one locked, and the pool then hangs for good. Only the main thread is ever interrupted.
    """
    if threading.current_thread() is not threading.main_thread():
        return function()
    reply: SimpleQueue[tuple[bool, Any]] = SimpleQueue()

    def call() -> None:
        try:
            reply.put((True, function()))
        except BaseException as error:
            reply.put((False, error))

    _thread.start_new_thread(call, ())  # `Thread.start` waits on just such a lock.
    succeeded, outcome = reply.get()
    if succeeded:
        return outcome
    try:
        raise outcome
    finally:
        del outcome  # Its traceback holds this frame, and the cycle would keep the call's tensors.
