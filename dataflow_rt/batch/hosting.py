"""Gets a job its cluster: the caller's, one that is joined by address, or one started on this host."""

from __future__ import annotations

import os
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from dataflow_rt.errors import Error
from dataflow_rt.extras import require
from dataflow_rt.options import usable_cores


def start_client(
    stack: ExitStack, client: Any, workers: int | None, threads: int | None, gpus: bool
) -> Future[Any]:
    """The client, or None to run in this process. Workers start while the caller compiles and counts."""
    if client is not None and workers is not None:
        raise Error("--workers starts a cluster and --scheduler joins one; give only one of them")
    inner = stack.enter_context(ExitStack())
    pool = stack.enter_context(ThreadPoolExecutor(1, "dataflow-rt-start"))
    return pool.submit(_client, inner, client, workers, threads, gpus)


def _client(stack: ExitStack, client: Any, workers: int | None, threads: int | None, gpus: bool) -> Any:
    if workers is None and not isinstance(client, str):
        if getattr(client, "asynchronous", False):
            raise Error("run_batch waits for its job, so it needs a synchronous client or an address")
        return client
    require("a job on workers", "distributed")
    from dataflow_rt.scheduler.clusters import connect, local_cluster, share_cores

    if workers is None:
        return stack.enter_context(connect(client))
    shares = share_cores(min(threads or usable_cores(), usable_cores()), workers)
    return stack.enter_context(local_cluster(shares, _choose_gpus(workers) if gpus else ()))


def _choose_gpus(workers: int) -> list[str]:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    # The driver's device files count them without starting CUDA in this process.
    everything = map(str, range(len(list(Path("/dev").glob("nvidia[0-9]*")))))
    gpus = [gpu for gpu in (everything if listed is None else listed.split(",")) if gpu.strip()]
    if workers > len(gpus):
        raise Error(
            f"each worker takes a GPU of its own: --workers is {workers}, and {len(gpus)} are visible"
        )
    return gpus[:workers]
