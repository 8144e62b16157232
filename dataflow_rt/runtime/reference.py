"""How a compiled model travels: as its artifact's name, which each process looks up in its own cache.

A worker that misses the artifact gets it from the client. Nothing is opened while it is unpickled, since a
cluster does that on its scheduler too, and on event loops that must not wait.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from dataflow_rt.cache import cache_errors, cache_folder, source_digest, writing_to
from dataflow_rt.errors import Error
from dataflow_rt.eviction import record_write
from dataflow_rt.lowering.artifact import CONSTANTS_FILE, GRAPH_FILE, Artifact, UnusableArtifact
from dataflow_rt.options import Options, usable_cores
from dataflow_rt.scheduler.shipping import current_client, current_worker, offer, receive
from dataflow_rt.staging import replacing


@dataclass(frozen=True)
class EngineReference:
    name: str
    options: Options
    made_by: str = field(default_factory=lambda: source_digest(""))

    @staticmethod
    def to(artifact: Artifact, options: Options, client: Any = None) -> EngineReference:
        """The workers of `client`, or else of the current client, can fetch the artifact from now on."""
        artifact.ensure_stored()
        if client := client or current_client():
            offer(client, artifact.name, [artifact.folder / name for name in (CONSTANTS_FILE, GRAPH_FILE)])
        return EngineReference(artifact.name, options)

    def here(self) -> EngineReference:
        """On a worker, a model has no more threads than the worker has."""
        worker = current_worker()
        if worker is None:
            return self
        threads = min(self.options.thread_count, worker.state.nthreads, usable_cores())
        return replace(self, options=replace(self.options, threads=threads))

    def open_artifact(self) -> Artifact:
        if self.made_by != source_digest(""):
            raise Error(
                "this model was compiled by another version of dataflow-rt; compile it again, and on a "
                "cluster install one version on the client and all workers"
            )
        with cache_errors():
            folder = cache_folder("artifacts") / self.name
            try:
                return Artifact(folder)
            except UnusableArtifact:
                if (worker := current_worker()) is None:
                    raise
            with writing_to(folder):
                with suppress(UnusableArtifact):  # Another worker on this host has just fetched it.
                    return Artifact(folder)
                with replacing(folder / GRAPH_FILE) as graph, replacing(folder / CONSTANTS_FILE) as constants:
                    receive(worker, self.name, {GRAPH_FILE: graph, CONSTANTS_FILE: constants})
                artifact = Artifact(folder)
            record_write(artifact.nbytes)
        return artifact
