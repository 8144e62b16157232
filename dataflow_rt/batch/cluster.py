"""Lanes on the workers of a Dask cluster. A task carries its rows and the name of a pin, and nothing else."""

from __future__ import annotations

import os
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from threading import Event

import pyarrow as pa
from distributed import Client, Future, KilledWorker

from dataflow_rt.batch.encoders.images import ImageEncoder
from dataflow_rt.batch.lanes import Lanes, SendAgain, WorkerDied
from dataflow_rt.batch.output import RESUMABLE
from dataflow_rt.batch.pipeline import Outcome, Pipeline, Plan
from dataflow_rt.errors import Error
from dataflow_rt.runtime.engine import Engine
from dataflow_rt.runtime.model import CompiledModel
from dataflow_rt.runtime.reference import EngineReference
from dataflow_rt.scheduler.pinning import pinned, pinned_object

_CENSUS_SECONDS = 1.0
_POLL_SECONDS = 0.2
_FETCH_SECONDS = 60.0

# A local file's path, size and time of change, by which a worker knows that it sees the client's disk.
Witness = tuple[str, int, int]


@contextmanager
def cluster_lanes(client: Client, model: CompiledModel, plan: Plan) -> Iterator[Lanes]:
    reference = model.engine.reference(client)
    with pinned(client, partial(_Station, reference, plan)) as pin:
        lanes = _Workers(client, pin, plan)
        try:
            yield lanes
        finally:
            lanes.cancel()


class _Station:
    """What a job pins on a worker."""

    def __init__(self, reference: EngineReference, plan: Plan) -> None:
        self._model = CompiledModel(Engine(reference.open_artifact(), reference.here().options))
        self.pipeline = Pipeline(self._model, plan)

    def close(self) -> None:
        self.pipeline.stop()
        self._model.close()


class _FilesUnseen(Exception):
    """The worker does not share the client's disk."""


def _process(pin: str, rows: pa.RecordBatch, witness: Witness | None) -> Outcome:
    if witness is not None and _witness(witness[0]) != witness:
        raise _FilesUnseen
    return pinned_object(pin).pipeline.process(rows)


def _witness(path: str) -> Witness | None:
    with suppress(OSError, ValueError):
        status = os.stat(path)
        return path, status.st_size, int(status.st_mtime)
    return None


class _Workers(Lanes):
    def __init__(self, client: Client, pin: str, plan: Plan) -> None:
        self._client = client
        self._pin = pin
        self._images = plan.encoder if isinstance(plan.encoder, ImageEncoder) else None
        self._sends_files = False
        self._futures: dict[Future, int] = {}
        self._threads = 0
        self._counted_at = -_CENSUS_SECONDS

    def count(self) -> int:
        if time.monotonic() - self._counted_at >= _CENSUS_SECONDS:
            self._threads, self._counted_at = sum(self._workers().values()), time.monotonic()
        return self._threads

    def window(self) -> int:
        """Enough that a lane never waits for the client, and that a cluster with no workers sees work."""
        return 2 * max(1, self.count())

    def submit(self, rows: pa.RecordBatch, worker: str | None = None) -> Future:
        witness = None
        if self._images is not None and self._sends_files:
            rows = self._images.with_contents(rows)
        elif self._images is not None:
            witness = next(filter(None, map(_witness, self._images.local_files(rows))), None)
        # A copy, since a slice pickles with all of the buffers behind it.
        rows = pa.concat_batches([rows])
        key = f"dataflow-rt-chunk-{uuid.uuid4().hex}"
        future = self._client.submit(_process, self._pin, rows, witness, key=key, workers=worker and [worker])
        self._futures[future] = rows.nbytes
        return future

    def result(self, future: Future) -> Outcome:
        try:
            outcome = future.result(_FETCH_SECONDS)
            return replace(outcome, sent_bytes=self._futures[future])
        except KilledWorker as cause:
            raise WorkerDied from cause
        except _FilesUnseen as cause:
            self._sends_files = True
            raise SendAgain from cause
        except TimeoutError as cause:
            if future.status == "error":
                raise
            raise SendAgain from cause  # The result was lost with its worker.
        except CancelledError as cause:
            raise _lost_scheduler(cause) from cause
        finally:
            del self._futures[future]
            future.release()

    def run_alone(self, rows: pa.RecordBatch) -> Outcome:
        """Tied to one worker, or the scheduler would try it on three more."""
        while not (workers := self._workers()):
            time.sleep(_POLL_SECONDS)
        worker = min(workers)
        future = self.submit(rows, worker)
        done = Event()
        future.add_done_callback(lambda _: done.set())
        while not done.wait(_POLL_SECONDS):
            if not future.done() and worker not in self._workers():
                del self._futures[future]
                future.release()
                raise WorkerDied
        return self.result(future)

    def cancel(self) -> None:
        for future in self._futures:
            future.release()

    def _workers(self) -> dict[str, int]:
        try:
            if self._client.status != "running":
                raise OSError(f"the client is {self._client.status}")
            return self._client.nthreads()
        except OSError as cause:
            raise _lost_scheduler(cause) from cause


def _lost_scheduler(cause: BaseException) -> Error:
    return Error(f"the cluster has dropped the job ({cause}). {RESUMABLE}")
