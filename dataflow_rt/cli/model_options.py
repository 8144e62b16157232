"""The model argument and the options of `compile`, which most commands share."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

import dataflow_rt as dfrt
from dataflow_rt.options import EXECUTOR_NAMES, GRANULARITIES, PRECISIONS

if TYPE_CHECKING:
    from dataflow_rt.runtime.model import CompiledModel

_COMPILE_OPTIONS = ("backend", "executor", "granularity", "threads", "precision", "memory_limit")


def add_model_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model file, or hf://org/repo/file")
    group = parser.add_argument_group("compiling")
    group.add_argument(
        "--backend",
        type=lambda names: names.split(","),
        help="cpu (the default), numpy or cuda; or several to place operations among, as in cuda,cpu",
    )
    group.add_argument("--executor", choices=EXECUTOR_NAMES, help="default: parallel")
    group.add_argument("--granularity", choices=GRANULARITIES, help="op makes a task of each function")
    group.add_argument("--threads", type=int, metavar="N", help="default: every core that may be used")
    group.add_argument("--precision", choices=PRECISIONS, help="default: float32")
    group.add_argument("--memory-limit", metavar="SIZE", help="for activations and scratch, as in 256MB")


def compile_model(arguments: Namespace) -> CompiledModel:
    given = {name: value for name in _COMPILE_OPTIONS if (value := getattr(arguments, name)) is not None}
    return dfrt.compile(arguments.model, **given)
