"""Fine-tune a model on arrays from an .npz file, and write it as ONNX."""

from __future__ import annotations

import os
import sys
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import dataflow_rt as dfrt
from dataflow_rt.cli.model_options import add_model_arguments, compile_options

if TYPE_CHECKING:
    from dataflow_rt.training.epochs import Batches

_TRAINER_OPTIONS = ("loss", "optimizer", "learning_rate", "momentum", "train", "freeze", "class_axis")
_BATCH_SIZE = 32
# Seconds between reports within an epoch: on a terminal, and in a log.
_REPORT_SECONDS = {True: 0.2, False: 10.0}


def _at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise ArgumentTypeError(f"must be at least {least}")
        return int(text)

    return integer


def add_arguments(parser: ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("data", type=Path, metavar="DATA.npz", help="an array for each input by name, and the target")
    add("-o", "--output", type=Path, metavar="TUNED.onnx", help="default: the model's name, with .tuned.onnx")
    add("--target", default="target", metavar="NAME", help="the array to learn (default: target)")
    add("--loss", choices=("cross_entropy", "mse"), help="default: cross_entropy")
    add("--loss-output", metavar="NAME", help="the output that the loss takes (default: the first)")
    add("--class-axis", type=int, metavar="N", help="of the logits (default: the last)")
    add("--optimizer", choices=("sgd", "adam"), help="default: sgd")
    add("--learning-rate", type=float, metavar="RATE", help="default: 0.001")
    add("--momentum", type=float, help="for sgd (default: 0)")
    add("--train", action="append", metavar="PATTERN", help="only these weights; may be repeated")
    add("--freeze", action="append", metavar="PATTERN", help="not these weights; may be repeated")
    add("--list-weights", action="store_true", help="print the weights that would be trained, and stop")
    add("--epochs", type=_at_least(1), default=1, metavar="N", help="in all, when resuming too (default: 1)")
    add("--batch-size", type=_at_least(1), metavar="N", help=f"default: the model's own, or {_BATCH_SIZE}")
    add("--seed", type=_at_least(0), default=0, metavar="N", help="for shuffling (default: 0)")
    add(
        "--checkpoint", type=Path, metavar="FILE", help="saved as the run goes, and resumed from if it exists"
    )
    add("--checkpoint-every", type=_at_least(1), metavar="STEPS", help="default: after each epoch")


def run(arguments: Namespace) -> int:
    from dataflow_rt.training.epochs import Batches, read_examples

    output = arguments.output or Path(f"{Path(arguments.model).stem}.tuned.onnx")
    _check_paths(arguments, output)
    inputs, target = read_examples(arguments.data, arguments.target)
    options = {name: value for name in _TRAINER_OPTIONS if (value := getattr(arguments, name)) is not None}
    options |= compile_options(arguments)
    with dfrt.Trainer(arguments.model, output=arguments.loss_output, **options) as trainer:
        if arguments.list_weights:
            print("\n".join(f"{name}: {w.dtype}{list(w.shape)}" for name, w in trainer.weights.items()))
            return 0
        trainer.check_export()
        fixed = next((x.shape[0] for x in trainer.inputs if x.shape and isinstance(x.shape[0], int)), None)
        size = arguments.batch_size or fixed or _BATCH_SIZE
        batches = Batches(inputs, target, size, arguments.seed, drops_rest=fixed is not None)
        if not batches.per_epoch:
            raise dfrt.InputError(f"the model takes batches of {size}, and there are {len(target)} examples")
        _train(trainer, batches, arguments)
        trainer.export(output)
    print(f"wrote {output}")
    return 0


def _check_paths(arguments: Namespace, output: Path) -> None:
    """Before any work is done. Only the model may be replaced, and only by the tuned one."""
    checkpoint, data = arguments.checkpoint, arguments.data
    if arguments.checkpoint_every and not checkpoint:
        raise dfrt.Error("--checkpoint-every needs --checkpoint")
    for path, others in (output, [data]), (checkpoint, [data, output, Path(arguments.model)]):
        if path and path.resolve() in [other.resolve() for other in others]:
            raise dfrt.Error(f"{path} is given for two purposes; choose another file")
        if path and (not path.parent.is_dir() or (path.exists() and not path.is_file())):
            raise dfrt.Error(f"cannot write {path}: it must be a plain file, in a folder that exists")
        if path and not os.access(path.parent, os.W_OK):
            raise dfrt.Error(f"cannot write {path}: its folder is read-only")


def _train(trainer: dfrt.Trainer, batches: Batches, arguments: Namespace) -> None:
    checkpoint, total = arguments.checkpoint, arguments.epochs * batches.per_epoch
    notes: dict[str, Any] = batches.identity() if checkpoint else {}
    if checkpoint and checkpoint.exists():
        written = trainer.load_checkpoint(checkpoint)
        if changed := [key for key, value in notes.items() if written.get(key) != value]:
            raise dfrt.Error(
                f"{checkpoint} is from a run with a different {changed[0]}; name a new checkpoint"
            )
        print(f"resuming after step {trainer.steps}", file=sys.stderr)
    progress = _Progress(batches.per_epoch, arguments.epochs)
    try:
        for inputs, target in batches.between(trainer.steps, total):
            progress.report(trainer.step(inputs, target), len(target), trainer.steps)
            is_due = trainer.steps % (arguments.checkpoint_every or batches.per_epoch) == 0
            if checkpoint and (is_due or trainer.steps == total):
                trainer.save_checkpoint(checkpoint, notes)
    except KeyboardInterrupt:
        if checkpoint:
            trainer.save_checkpoint(checkpoint, notes)
            print(f"\nsaved step {trainer.steps} in {checkpoint}; run again to go on", file=sys.stderr)
        raise


class _Progress:
    """A line for each epoch with its mean loss, and on stderr how far the present one has come."""

    def __init__(self, per_epoch: int, epochs: int) -> None:
        self._per_epoch, self._epochs = per_epoch, epochs
        self._is_terminal = sys.stderr.isatty()
        self._begin_epoch()

    def _begin_epoch(self) -> None:
        self._sum, self._rows = 0.0, 0
        self._began = self._reported = time.monotonic()

    def report(self, loss: float, rows: int, steps: int) -> None:
        self._sum, self._rows, now = self._sum + loss * rows, self._rows + rows, time.monotonic()
        epoch, index = divmod(steps - 1, self._per_epoch)
        line = (
            f"epoch {epoch + 1}/{self._epochs}  step {index + 1}/{self._per_epoch}  "
            f"loss {self._sum / self._rows:.4g}  {self._rows / (now - self._began):,.0f} rows/s"
        )
        # The cursor goes back to the start, so that whatever comes next replaces the line.
        clear, end = ("\x1b[K", "\r") if self._is_terminal else ("", "\n")
        if index + 1 == self._per_epoch:
            print(clear, end="", file=sys.stderr, flush=True)
            print(line, flush=True)
            self._begin_epoch()
        elif now - self._reported >= _REPORT_SECONDS[self._is_terminal]:
            print(clear + line, end=end, file=sys.stderr, flush=True)
            self._reported = now
