"""`run_batch`: a model over files, into a folder of Parquet parts."""

from __future__ import annotations

import inspect
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from dataflow_rt.batch.hosting import start_client
from dataflow_rt.batch.recipe import Reading, Recipe, check_count, take_settings
from dataflow_rt.batch.side_files import tokenizer_beside
from dataflow_rt.errors import Error
from dataflow_rt.extras import require
from dataflow_rt.runtime.compiler import compile
from dataflow_rt.runtime.model import CompiledModel

if TYPE_CHECKING:
    from dataflow_rt.batch.output import Output
    from dataflow_rt.batch.pipeline import Plan
    from dataflow_rt.batch.sources.base import Source
    from dataflow_rt.batch.summary import Summary

# Where this many lanes keep a GPU busy, they take the others' memory: longer chunks need less padding.
_QUICK_LANES = 6


def run_batch(
    model: Any,
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    client: Any = None,
    *,
    workers: int | None = None,
    overwrite: bool = False,
    keep_going: bool = False,
    progress: bool = True,
    **settings: Any,
) -> Summary:
    """Run a model on every row of `source`, and write the results to the folder `out`, in order.

    `model` is compiled, or is anything that `compile` takes. `client` is a Dask client or a scheduler's
    address, and `workers` starts a cluster on this host; with neither, the job runs on threads here.
    The settings are the options of the `batch` command, as in `text="body", pool="mean", keep=["id"]`.
    A job that was stopped resumes when it is called again.
    """
    began = time.perf_counter()
    require("a batch job", "pyarrow", "fsspec", "tqdm")
    check_count("workers", workers)
    if not isinstance(source, str | os.PathLike) or not isinstance(out, str | os.PathLike):
        raise Error("run_batch reads a path or URL and writes to one; for a Dask collection use predict")
    source, out = os.fspath(source), os.fspath(out)
    reading = take_settings(Reading, settings)
    recipe, options = split_settings(model, settings)
    with ExitStack() as stack:
        backends = model.options.backends if isinstance(model, CompiledModel) else options.get("backend", ())
        threads = model.options.threads if isinstance(model, CompiledModel) else options.get("threads")
        starting = start_client(stack, client, workers, threads, gpus="cuda" in backends)

        from dataflow_rt.batch.identity import identify
        from dataflow_rt.batch.output import open_output
        from dataflow_rt.batch.sources import open_source
        from dataflow_rt.batch.summary import Summary

        rows = stack.enter_context(open_source(source, reading, out))
        if not isinstance(model, CompiledModel):
            model = stack.enter_context(compile(model, **options))
        plan = _plan(model, recipe, rows)
        output = stack.enter_context(open_output(out))
        gaps = output.begin(identify(model, rows, plan, reading), overwrite)
        errors = (
            _run(model, plan, rows, output, gaps, starting.result(), keep_going, progress) if gaps else []
        )
        output.finish(rows.rows, plan.schema)
        return Summary(
            out,
            rows.rows,
            bad_rows=sum(part.bad for part in output.parts.values()),
            truncated_rows=sum(part.truncated for part in output.parts.values()),
            resumed_rows=rows.rows - sum(map(len, gaps)),
            seconds=time.perf_counter() - began,
            first_errors=tuple(errors),
        )


def split_settings(model: Any, settings: dict[str, Any]) -> tuple[Recipe, dict[str, Any]]:
    """The recipe, and the options of `compile`."""
    recipe = take_settings(Recipe, settings)
    if recipe.text is not None and recipe.tokenizer is None:
        recipe = replace(recipe, tokenizer=tokenizer_beside(model))
    for name in settings:
        if name not in inspect.signature(compile).parameters:
            raise Error(f"there is no setting {name!r}; they are the options of `dataflow-rt batch --help`")
        if isinstance(model, CompiledModel):
            raise Error(f"the model is compiled already, so {name} must be given to compile")
    return recipe, settings


def _plan(model: CompiledModel, recipe: Recipe, source: Source) -> Plan:
    from dataflow_rt.batch.pipeline import make_plan

    if source.image_column is not None:
        if not (recipe.image or recipe.preprocess or recipe.text or recipe.inputs):
            recipe = replace(recipe, image=source.image_column)
        recipe = replace(recipe, keep=tuple(dict.fromkeys([source.image_column, *recipe.keep])))
    plan = make_plan(model, recipe, source.header, source.folder)
    source.check_columns(plan.columns)
    return plan


def _run(
    model: CompiledModel,
    plan: Plan,
    source: Source,
    output: Output,
    gaps: list[range],
    client: Any,
    keep_going: bool,
    shown: bool,
) -> list[tuple[int, str]]:
    """The first few errors."""
    from dataflow_rt.batch.chunks import CHUNK_BYTES, FIRST_ROWS, Chunker
    from dataflow_rt.batch.commits import PARTS_AHEAD, Committer
    from dataflow_rt.batch.driver import Driver
    from dataflow_rt.batch.lanes import thread_lanes
    from dataflow_rt.batch.progress_bar import showing_progress

    most_bytes = CHUNK_BYTES
    if client is None:
        threads = model.engine.threads
        count = min(threads, _QUICK_LANES) if model.engine.crossing and plan.encoder.is_quick else threads
        most_bytes *= min(threads // count, 4)
        opening = thread_lanes(model, plan, count)
    else:
        from dataflow_rt.batch.cluster import cluster_lanes

        opening = cluster_lanes(client, model, plan)
    # A device takes as long over a few texts as over a thousand.
    window = model.engine.crossing and plan.encoder.window()
    chunker = Chunker(source, plan.columns, gaps, window // 4 if window else FIRST_ROWS, most_bytes)
    done, bad = source.rows - chunker.remaining, sum(part.bad for part in output.parts.values())
    with (
        opening as lanes,
        ThreadPoolExecutor(max(1, PARTS_AHEAD), "dataflow-rt-parquet") as pool,
        showing_progress(source.rows, done, bad, shown) as progress,
    ):
        committer = Committer(output, gaps, done == bad and not keep_going, pool)
        Driver(chunker, lanes, committer, plan, progress).run()
    return progress.first_errors
