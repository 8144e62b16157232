"""Keeps one costly object on each worker for the length of a job.

A worker plugin carries the recipe for the object, never its weights. The scheduler hands the plugin to
every worker that joins or restarts, and the first task there makes the object. It is closed when the job
ends, or when the job's client disconnects.
"""

from __future__ import annotations

import asyncio
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from threading import Lock
from typing import Any

from distributed import Client, SchedulerPlugin, WorkerPlugin, get_worker
from distributed.protocol import pickle


@contextmanager
def pinned(client: Client, make: Callable[[], Any]) -> Iterator[str]:
    """The name under which tasks find what `make` returns. That must have a `close` method."""
    name = f"{_prefix(client.id)}{uuid.uuid4().hex}"
    client.register_plugin(_Unpinner())
    client.register_plugin(_Pin(pickle.dumps(make)), name=name)
    try:
        yield name
    finally:
        if client.status == "running":
            with suppress(OSError):  # A scheduler that has gone holds no pins.
                client.unregister_worker_plugin(name)


def pinned_object(name: str) -> Any:
    """For a task: the object on its worker."""
    pin: Any = get_worker().plugins[name]
    return pin.get()


def _prefix(client_id: str) -> str:
    return f"dataflow-rt-pin/{client_id}/"


class _Pin(WorkerPlugin):
    def __init__(self, pickled_maker: bytes) -> None:
        # Unpickled by a task, so that a module missing on a worker is an error that reaches the client.
        self._pickled_maker = pickled_maker
        self._object: Any = None

    def setup(self, worker: Any) -> None:
        self._lock = Lock()

    def get(self) -> Any:
        with self._lock:
            if self._object is None:
                self._object = pickle.loads(self._pickled_maker)()
            return self._object

    async def teardown(self, worker: Any) -> None:
        await asyncio.to_thread(self._close)

    def _close(self) -> None:
        with self._lock:
            if self._object is not None:
                self._object.close()


class _Unpinner(SchedulerPlugin):
    """Clears up after clients that were killed."""

    name = "dataflow-rt-unpinner"
    idempotent = True

    def remove_client(self, scheduler: Any, client: str) -> None:
        for name in list(scheduler.worker_plugins):
            if name.startswith(_prefix(client)):
                scheduler.loop.add_callback(scheduler.unregister_worker_plugin, None, name)
