"""The options that choose inputs, for the commands that look at a model."""

from __future__ import annotations

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from dataflow_rt.cli.counts import count
from dataflow_rt.errors import InputError

if TYPE_CHECKING:
    import numpy as np

    from dataflow_rt.diagnostics.samples import Shapes
    from dataflow_rt.ir.graph import Graph


def add_input_arguments(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("inputs", "Free sizes are guessed, and values made up, unless given.")
    group.add_argument("--inputs", type=Path, metavar="INPUTS.npz", help="one array for each input, by name")
    group.add_argument("--batch", type=count, metavar="N", help="the leading free size; default: 1")
    group.add_argument(
        "--shape",
        type=_named_shape,
        action="append",
        default=[],
        metavar="NAME=SIZES",
        help="an input's shape, as in x=8x3x224x224, or a free size, as in length=64; may be repeated",
    )


def chosen_shapes(arguments: Namespace, graph: Graph) -> Shapes:
    from dataflow_rt.diagnostics.samples import choose_shapes

    if arguments.inputs:
        return {name: array.shape for name, array in chosen_inputs(arguments, graph).items()}
    return choose_shapes(graph, dict(arguments.shape), arguments.batch)


def chosen_inputs(arguments: Namespace, graph: Graph) -> dict[str, np.ndarray]:
    from dataflow_rt.array_files import read_arrays
    from dataflow_rt.diagnostics.samples import make_inputs

    if not arguments.inputs:
        return make_inputs(graph, chosen_shapes(arguments, graph))
    if arguments.shape or arguments.batch:
        raise InputError("--inputs has shapes of its own; leave out --shape and --batch")
    return read_arrays(arguments.inputs)


def _named_shape(text: str) -> tuple[str, tuple[int, ...]]:
    if not (match := re.fullmatch(r"(.+)=(\d{1,12}(?:[x,]\d{1,12})*)?", text)):
        raise ArgumentTypeError(f"expected NAME=SIZES, as in x=8x3x224x224 or length=64, not {text!r}")
    return match[1], tuple(map(int, re.findall(r"\d+", match[2] or "")))
