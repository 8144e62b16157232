"""The queue behind asynchronous runs."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from dataflow_rt.scheduler.forking import ForkAware
from dataflow_rt.scheduler.threads import Pool, shielded

T = TypeVar("T")

_QUEUED_PER_THREAD = 4


class CallQueue(ForkAware):
    """Holds a few calls for each thread, and one more for each caller that is waiting."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        super().__init__()

    def renew(self) -> None:
        self._own_thread = threading.local()
        self._pool = Pool(self._threads, "dataflow-rt-call", setattr, (self._own_thread, "is_ours", True))
        self._recent: deque[threading.Lock] = deque()

    def submit_and_wait_for_room(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        # A plain lock for each call: it keeps no result alive, and Ctrl-C cannot spoil a wait for it.
        unfinished = threading.Lock()
        unfinished.acquire()

        def start() -> Future[T]:
            future = self.submit(function, *arguments)
            future.add_done_callback(lambda _: unfinished.release())
            self._recent.append(unfinished)
            return future

        future = shielded(start)
        if len(self._recent) > _QUEUED_PER_THREAD * self._threads:
            oldest = self._recent.popleft()
            if not self._on_own_thread():
                oldest.acquire()
        return future

    def submit(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        """For a caller that waits for the result itself."""
        return self._pool.submit(function, *arguments)

    def close(self, then: Callable[[], None]) -> None:
        """Finish what was submitted, and `then` free what it needed."""
        if self._on_own_thread():
            threading.Thread(target=self.close, args=[then]).start()
        else:
            self._pool.close()
            then()

    def _on_own_thread(self) -> bool:
        """A callback runs on our threads, and would wait there for itself."""
        return hasattr(self._own_thread, "is_ours")
