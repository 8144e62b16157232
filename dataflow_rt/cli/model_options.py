"""The model argument and the options of `compile`, which most commands share."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

import dataflow_rt as dfrt
from dataflow_rt.options import EXECUTOR_NAMES, GRANULARITIES, PLANNER_NAMES, PRECISIONS

if TYPE_CHECKING:
    from dataflow_rt.runtime.model import CompiledModel

_COMPILE_OPTIONS = ("backend", "executor", "granularity", "threads", "precision", "memory_limit", "planner")


def add_model_arguments(parser: ArgumentParser, executor: str = "parallel") -> None:
    """`executor` is the command's default, for its help."""
    parser.add_argument("model", metavar="MODEL", help="a model file, or hf://org/repo/file")
    group = parser.add_argument_group("compiling")
    group.add_argument(
        "--backend",
        type=lambda names: names.split(","),
        help="cpu (the default), numpy or cuda; or several to place operations among, as in cuda,cpu",
    )
    for kind, metavar in ("operator", "TYPE"), ("node", "NAME"):
        group.add_argument(
            f"--place-{kind}",
            nargs=2,
            action="append",
            default=[],
            metavar=(metavar, "BACKEND"),
            help=f"run this {kind} on that backend; may be repeated",
        )
    group.add_argument("--place-default", metavar="BACKEND", help="for the rest, which is otherwise measured")
    group.add_argument("--placement-profile", metavar="FILE", help="where measured costs are kept")
    group.add_argument("--executor", choices=EXECUTOR_NAMES, help=f"default: {executor}")
    group.add_argument("--granularity", choices=GRANULARITIES, help="op makes a task of each function")
    group.add_argument("--threads", type=int, metavar="N", help="default: every core that may be used")
    group.add_argument("--precision", choices=PRECISIONS, help="default: float32")
    group.add_argument("--memory-limit", metavar="SIZE", help="for activations and scratch, as in 256MB")
    group.add_argument("--planner", choices=PLANNER_NAMES, help="default: auto, the smallest plan")


def compile_options(arguments: Namespace) -> dict[str, Any]:
    given = {name: value for name in _COMPILE_OPTIONS if (value := getattr(arguments, name)) is not None}
    by_hand = (arguments.place_default, dict(arguments.place_operator), dict(arguments.place_node))
    if any(by_hand) or arguments.placement_profile:
        given["placement"] = dfrt.Placement(*by_hand, arguments.placement_profile)
    return given


def compile_model(arguments: Namespace) -> CompiledModel:
    return dfrt.compile(arguments.model, **compile_options(arguments))
