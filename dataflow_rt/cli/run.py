"""Run a model once, on arrays from an .npz file."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from pathlib import Path

from dataflow_rt.cli.model_options import add_model_arguments, compile_model
from dataflow_rt.cli.result_files import check_writable


def add_arguments(parser: ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("inputs", type=Path, metavar="INPUTS.npz", help="one array for each input, by name")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="OUTPUTS.npz")


def run(arguments: Namespace) -> int:
    from dataflow_rt.array_files import read_arrays, write_arrays

    check_writable(arguments.output, arguments.inputs, arguments.model)
    inputs = read_arrays(arguments.inputs)
    with compile_model(arguments) as model:
        outputs = model.run(inputs)
    write_arrays(arguments.output, outputs)
    for name, value in outputs.items():
        print(f"{name}: {value.dtype}{list(value.shape)}")
    return 0
