"""Run a model on every row of some files, into a folder of Parquet. The same command resumes a job."""

from __future__ import annotations

import runpy
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import fields
from importlib import import_module
from pathlib import Path
from typing import Any

import dataflow_rt as dfrt
from dataflow_rt.batch import recipe
from dataflow_rt.cli.model_options import add_model_arguments, compile_options

FINISHED_WITH_BAD_ROWS = 3


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = (
        f"Exit status: 0 if every row is good, {FINISHED_WITH_BAD_ROWS} if the job finished with bad rows."
    )
    add_model_arguments(parser)
    parser.add_argument("source", metavar="SOURCE", help="a file, folder or glob, local or any fsspec URL")
    parser.add_argument("out", metavar="OUT", help="a new folder, or that of the job to resume")

    add = parser.add_argument_group("columns").add_argument
    add("--keep", action="append", metavar="COLUMN", help="copy it to the output; may be repeated")
    add(
        "--input",
        action="append",
        type=_assignment,
        dest="inputs",
        metavar="INPUT=COLUMN[,...]",
        help="where the names differ, or to join columns into one vector; may be repeated",
    )
    add("--output", action="append", dest="outputs", metavar="OUTPUT", help="write only these; default: all")
    add("--real-values", action="store_true", help="quantise inputs and dequantise outputs as the model says")
    add("--preprocess", metavar="FILE.py:NAME", help="a function from a row to the model's inputs")
    add("--postprocess", metavar="FILE.py:NAME", help="a function from a row's outputs to columns")

    add = parser.add_argument_group("text").add_argument
    add("--text", metavar="COLUMN", help="tokenise this column")
    add("--text-pair", metavar="COLUMN", help="the second text, for a model that takes pairs")
    add("--tokenizer", metavar="FILE", help="default: the tokenizer.json beside the model")
    add("--max-length", type=int, metavar="N", help="in tokens; default: the model's fixed length, or 512")
    add("--prefix", metavar="TEXT", help="put before each text, as in 'query: '")
    add("--pool", choices=recipe.POOLS, help="make one embedding from the vectors of the tokens")
    add("--normalize", action="store_true", help="scale vectors to length 1")

    add = parser.add_argument_group("images").add_argument
    add("--image", metavar="COLUMN", help="a column of image bytes or paths; a folder of images needs none")
    add("--image-size", type=_sizes, metavar="H[,W]", help="default: the model's own, or 224")
    add("--fit", choices=recipe.FITS, help="default: crop, which takes the middle")
    add("--crop-fraction", type=float, metavar="F", help="how much of the shorter side; default: 0.875")
    add("--interpolation", choices=recipe.INTERPOLATIONS, help="default: bilinear")
    add("--mean", type=_numbers, metavar="R,G,B", help="of pixels from 0 to 1; default: ImageNet's")
    add("--std", type=_numbers, metavar="R,G,B", help="likewise")

    add = parser.add_argument_group("classes").add_argument
    add("--top-k", type=int, metavar="K", help="write the best classes only; default with --labels: 5")
    add("--labels", metavar="FILE", help="a name on each line, or a config.json")
    add("--scores", choices=recipe.SCORES, help="default: softmax, unless the model ends in one")

    add = parser.add_argument_group("reading").add_argument
    add("--format", choices=recipe.FORMATS, help="default: by the files' names")
    add("--separator", metavar="CHARACTER", help="of CSV; default: detected")
    add("--skip-rows", type=int, metavar="N", help="lines above the header of CSV; default: detected")
    add("--decimal-comma", action="store_true", help="numbers in text are written as in 1234,5")
    add("--encoding", metavar="NAME", help="of CSV and JSON Lines; default: utf-8")

    add = parser.add_argument_group("running").add_argument
    add("--workers", type=int, metavar="N", help="processes on this host, which share its cores")
    add("--scheduler", metavar="ADDRESS", help="use this Dask cluster")
    add("--batch-size", type=int, metavar="N", help="rows in a call; default: by tokens or bytes")
    add("--overwrite", action="store_true", help="delete an earlier job's results in OUT")
    add("--keep-going", action="store_true", help="even if the first rows all fail")
    add("--quiet", action="store_true", help="show no progress bar")


def run(arguments: Namespace) -> int:
    settings = {
        x.name: getattr(arguments, x.name) for kind in (recipe.Recipe, recipe.Reading) for x in fields(kind)
    }
    settings["inputs"] = dict(arguments.inputs or ())
    for name in ("preprocess", "postprocess"):
        settings[name] = settings[name] and _load_function(settings[name])
    try:
        summary = dfrt.run_batch(
            arguments.model,
            arguments.source,
            arguments.out,
            arguments.scheduler,
            workers=arguments.workers,
            overwrite=arguments.overwrite,
            keep_going=arguments.keep_going,
            progress=not arguments.quiet,
            **settings,
            **compile_options(arguments),
        )
    except KeyboardInterrupt:
        print("dataflow-rt: interrupted; the same command resumes the job", file=sys.stderr)
        raise
    print(summary)
    return FINISHED_WITH_BAD_ROWS if summary.bad_rows else 0


def _load_function(address: str) -> Any:
    """A function from a file travels to workers by value, so they need no copy of the file."""
    home, _, name = address.rpartition(":")
    if not home:
        raise dfrt.Error(f"{address!r} is not of the form FILE.py:NAME or MODULE:NAME")
    try:
        if home.endswith(".py"):
            sys.path.append(str(Path(home).absolute().parent))
            names = runpy.run_path(home, run_name="<batch functions>")
        else:
            names = vars(import_module(home))
    except Exception as cause:
        raise dfrt.Error(f"cannot load {home}: {type(cause).__name__}: {cause}") from cause
    if name not in names:
        raise dfrt.Error(f"{home} has no function {name!r}")
    return names[name]


def _assignment(text: str) -> tuple[str, list[str]]:
    name, equals, columns = text.partition("=")
    if not equals:
        raise ArgumentTypeError(f"expected INPUT=COLUMN, not {text!r}")
    return name, columns.split(",")


def _numbers(text: str, kind: type = float) -> list[Any]:
    try:
        return [kind(part) for part in text.split(",")]
    except ValueError:
        raise ArgumentTypeError(f"expected numbers with commas between them, not {text!r}") from None


def _sizes(text: str) -> list[int]:
    return _numbers(text.replace("x", ","), int)
