"""`compile`: from a model to something that runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dataflow_rt.cache import cache_root
from dataflow_rt.collector import postponing_full_collections
from dataflow_rt.frontends.loading import load, locate
from dataflow_rt.lowering.artifact import Artifact, store_artifact
from dataflow_rt.lowering.backend import BUILT_IN, Backend, create_backend
from dataflow_rt.lowering.lower import lower
from dataflow_rt.lowering.mapped_file import return_freed_memory
from dataflow_rt.lowering.placement import Placement
from dataflow_rt.ops.registry import all_operators
from dataflow_rt.options import Options
from dataflow_rt.progress import announce
from dataflow_rt.runtime.automatic import AutomaticModel
from dataflow_rt.runtime.engine import Engine
from dataflow_rt.runtime.fingerprint import fingerprinting
from dataflow_rt.runtime.model import CompiledModel
from dataflow_rt.runtime.source_index import Source, build_and_remember, find_artifact
from dataflow_rt.sizes import parse_size

_SLOW_MODEL_BYTES = 32 << 20


def compile(
    source: Any,
    backend: str | Sequence[str] = "cpu",
    executor: str = "parallel",
    granularity: str = "auto",
    threads: int | None = None,
    precision: str = "float32",
    memory_limit: int | str | None = None,
    *,
    placement: Placement | None = None,
    planner: str = "auto",
    poison: bool = False,
) -> CompiledModel:
    """Compile a graph, or anything that `load` takes.

    `memory_limit` bounds activations and scratch over all calls at once. `planner` names one way to place
    them, where by default the smallest plan wins.
    With several backends, `placement` says where operations run; what it leaves open is measured.
    `poison` overwrites each tensor as it is released, which shows a kernel that reads what it should not.
    """
    names = (backend,) if isinstance(backend, str) else tuple(backend)
    limit = None if memory_limit is None else parse_size(memory_limit, "memory_limit")
    options = Options(names, executor, granularity, threads, precision, limit, poison, planner)
    backends = {name: create_backend(name, options) for name in names}
    local = locate(source, weights=False)
    if not isinstance(local, Source):
        source = local = load(local)
    with fingerprinting(local) as digests:
        model: CompiledModel
        if len(backends) > 1 and (placement is None or placement.default is None):
            model = AutomaticModel(load(source), backends, options, placement or Placement())
        else:
            model = CompiledModel(Engine(_artifact(source, local, backends, options, placement), options))
    model.fingerprint = " ".join(sorted(digests))
    return model


@postponing_full_collections()
def _artifact(
    source: Any, local: Any, backends: Mapping[str, Backend], options: Options, placement: Placement | None
) -> Artifact:
    def build() -> Artifact:
        if isinstance(local, Path) and local.is_file() and local.stat().st_size > _SLOW_MODEL_BYTES:
            announce(f"compiling {local.name}, once, into {cache_root()}")
        artifact = store_artifact(lower(load(source), backends, options, placement))
        return_freed_memory(artifact.nbytes)
        return artifact

    if not isinstance(local, Source) or placement or not _is_repeatable(options):
        return build()
    return find_artifact(local, options) or build_and_remember(local, options, build)


def _is_repeatable(options: Options) -> bool:
    """Whether the file, the options and our own source decide the artifact.

    Others' backends and operators can change unseen, and so can the costs that place operations.
    """
    homes = {getattr(operator.compute, "__module__", "") for operator in all_operators().values()}
    is_ours = all(home.startswith("dataflow_rt.") for home in homes)
    return is_ours and len(options.backends) == 1 and options.backends[0] in BUILT_IN
