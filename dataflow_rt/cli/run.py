"""Run a model once, on arrays from an .npz file."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from pathlib import Path

from dataflow_rt.cli.model_options import add_model_arguments, compile_model


def add_arguments(parser: ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("inputs", type=Path, metavar="INPUTS.npz", help="one array for each input, by name")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="OUTPUTS.npz")


def run(arguments: Namespace) -> int:
    from dataflow_rt.array_files import read_arrays, write_arrays
    from dataflow_rt.errors import Error

    if arguments.output.resolve() in (arguments.inputs.resolve(), Path(arguments.model).resolve()):
        raise Error(f"{arguments.output} is also being read; write the outputs to another file")
    if not arguments.output.parent.is_dir():
        raise Error(f"there is no folder {arguments.output.parent} to write the outputs in")
    if arguments.output.exists() and not arguments.output.is_file():
        raise Error(f"{arguments.output} is not a plain file, so the outputs cannot take its place")
    inputs = read_arrays(arguments.inputs)
    with compile_model(arguments) as model:
        outputs = model.run(inputs)
    write_arrays(arguments.output, outputs)
    for name, value in outputs.items():
        print(f"{name}: {value.dtype}{list(value.shape)}")
    return 0
