"""The `dataflow-rt` command.

Each subcommand is a module here with `add_arguments(parser)` and `run(arguments) -> int`. They import
what is heavy inside `run`, so that `--help` is quick.
"""

from __future__ import annotations

import argparse
import io
import sys
from collections.abc import Sequence
from importlib import import_module

from dataflow_rt import Error, __version__

COMMANDS = ("run", "batch", "inspect", "profile", "bench", "train")

FAILED = 1
INTERRUPTED = 130


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="dataflow-rt", description="Run ONNX, TFLite and circle models.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = import_module(f"{__name__}.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = make_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Names and cells may hold what the locale cannot show.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return arguments.run(arguments)
    except (Error, OSError) as error:
        print(f"dataflow-rt: {error}", file=sys.stderr)
        return FAILED
    except KeyboardInterrupt:
        return INTERRUPTED
