"""Keeps a second job out of an output folder.

On a local or network disk that is a lock, which the kernel drops when its holder dies. Object stores have
no locks, so there a job renews a lease, and checks before each commit that the lease is still its own.
"""

from __future__ import annotations

import fcntl
import json
import os
import socket
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from threading import Event, Thread
from typing import Any

import psutil

from dataflow_rt.batch.locations import is_local
from dataflow_rt.errors import Error

LOCK = "_lock"
LEASE_SECONDS = 60.0


@contextmanager
def owning(system: Any, folder: str) -> Iterator[Callable[[], None]]:
    """Gives a function that raises if the folder has been taken since."""
    with (_locked if is_local(system) else _leased)(system, f"{folder}/{LOCK}") as check:
        yield check


def _taken(folder: str, detail: str = "") -> Error:
    return Error(f"another job is writing to {folder}{detail}; wait for it, or choose another folder")


@contextmanager
def _locked(system: Any, path: str) -> Iterator[Callable[[], None]]:
    def check() -> None:
        if not (os.path.exists(path) and os.path.samestat(os.stat(path), os.fstat(file.fileno()))):
            raise Error(f"{os.path.dirname(path)} was moved or deleted while the job ran")

    with open(path, "ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _taken(os.path.dirname(path)) from None
        try:
            yield check
        finally:  # Closing would not do: a child that was forked meanwhile holds the file open too.
            fcntl.flock(file, fcntl.LOCK_UN)


@contextmanager
def _leased(system: Any, path: str) -> Iterator[Callable[[], None]]:
    ours = {"host": socket.gethostname(), "pid": os.getpid(), "job": uuid.uuid4().hex}
    released = Event()

    def holder() -> dict[str, Any]:
        system.invalidate_cache(path)
        with suppress(FileNotFoundError, ValueError):
            return json.loads(system.cat_file(path))
        return {}

    def check() -> None:
        lease = holder()
        if lease.get("job", ours["job"]) != ours["job"]:
            raise _taken(os.path.dirname(path), f" (process {lease['pid']} on {lease['host']})")

    def renew() -> None:
        system.pipe_file(path, json.dumps(ours | {"until": time.time() + LEASE_SECONDS}).encode())

    def keep_renewing() -> None:
        while not released.wait(LEASE_SECONDS / 6):
            with suppress(OSError, Error):  # The next commit reports it.
                check()
                renew()

    lease = holder()
    if (
        lease
        and lease["until"] > time.time()
        and (lease["host"] != ours["host"] or psutil.pid_exists(lease["pid"]))
    ):
        left = lease["until"] - time.time()
        raise _taken(
            os.path.dirname(path), f" (on {lease['host']}; if it has died, its lease ends in {left:.0f} s)"
        )
    renew()
    check()
    renewer = Thread(target=keep_renewing, name="dataflow-rt-lease", daemon=True)
    renewer.start()
    try:
        yield check
    finally:
        released.set()
        renewer.join()
        with suppress(OSError, Error):
            check()
            system.rm_file(path)
