"""Starting a cluster on this host, and joining one that exists."""

from __future__ import annotations

import logging
import os
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import dask
from distributed import Client, Nanny, Scheduler, SpecCluster
from distributed.system import MEMORY_LIMIT

from dataflow_rt.scheduler.errors import Error

_LOOPBACK = {
    "host": "127.0.0.1",
    "protocol": "tcp://",
    "dashboard": False,
    "dashboard_address": "127.0.0.1:0",
}
_SETTINGS = {
    # Whoever submits the tasks finds the one that kills workers, at the cost of fewer deaths.
    "distributed.scheduler.allowed-failures": 0,
    # Nobody can see these without a dashboard, and they take the interpreter from the tasks.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.system-monitor.gil.enabled": False,
    # A busy core is not an unresponsive event loop.
    "distributed.admin.tick.limit": "1h",
}


def share_cores(cores: int, workers: int) -> list[int]:
    """Threads for each worker, which add up to the cores where there are enough.

    >>> share_cores(8, 3), share_cores(2, 3)
    ([3, 3, 2], [1, 1, 1])
    """
    return [max(1, cores // workers + (index < cores % workers)) for index in range(workers)]


@contextmanager
def local_cluster(threads: Sequence[int], gpus: Sequence[str] = ()) -> Iterator[Client]:
    """A worker process for each number of threads, each with its own GPU if any are given.

    Nothing listens beyond loopback, and a worker that dies is started again.
    """
    environments = [{"CUDA_VISIBLE_DEVICES": gpu} for gpu in gpus] or [{}] * len(threads)
    workers = {
        index: {"cls": Nanny, "options": {**_LOOPBACK, **_worker_options(count, sum(threads)), "env": env}}
        for index, (count, env) in enumerate(zip(threads, environments, strict=True))
    }
    scheduler = {"cls": Scheduler, "options": {**_LOOPBACK, "port": 0}}
    with (
        _keeping_environment(),
        dask.config.set(_SETTINGS),
        SpecCluster(workers, scheduler, silence_logs=logging.CRITICAL) as cluster,
        Client(cluster, set_as_default=False, direct_to_workers=True) as client,
    ):
        yield client


def connect(address: str) -> Client:
    """TLS is set up from Dask's own configuration."""
    try:
        return Client(address, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as cause:
        raise Error(f"cannot join the scheduler at {address}: {cause}") from cause


def dask_setup(worker: object) -> None:
    """Dask calls this in each of our workers. Ctrl-C reaches them too, and is the client's to handle."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _worker_options(threads: int, all_threads: int) -> dict[str, object]:
    return {
        "nthreads": threads,
        "preload": [__name__],
        "memory_limit": MEMORY_LIMIT * threads // all_threads,
        "silence_logs": logging.CRITICAL,
    }


@contextmanager
def _keeping_environment() -> Iterator[None]:
    """Nannies set their workers' variables, such as OMP_NUM_THREADS=1, in our own environment."""
    names = [*dask.config.get("distributed.nanny.pre-spawn-environ"), "PYTHONHASHSEED", "__DASK_PARENT_PID"]
    before = {name: os.environ.get(name) for name in names}
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
