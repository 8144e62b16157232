"""Fine-tune a model on arrays from an .npz file, and write it as ONNX."""

from __future__ import annotations

import sys
import time
from argparse import Action, ArgumentParser, Namespace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import dataflow_rt as dfrt
from dataflow_rt.cli.counts import count
from dataflow_rt.cli.model_options import add_model_arguments, compile_options
from dataflow_rt.cli.result_files import check_writable
from dataflow_rt.options import LOSS_NAMES, OPTIMIZER_NAMES

if TYPE_CHECKING:
    from dataflow_rt.training.epochs import Batches

_TRAINER_OPTIONS = ("loss", "optimizer", "learning_rate", "momentum", "train", "freeze", "class_axis")
_BATCH_SIZE = 32
# Seconds between reports within an epoch: on a terminal, and in a log.
_REPORT_SECONDS = {True: 0.2, False: 10.0}


class _ListWeights(Action):
    """A flag that makes the data optional. `const` is the data's argument."""

    def __call__(self, parser: ArgumentParser, namespace: Namespace, *_: Any, **__: Any) -> None:
        namespace.list_weights, self.const.required = True, False


def add_arguments(parser: ArgumentParser) -> None:
    add_model_arguments(parser, executor="linear")
    add = parser.add_argument
    data = add("data", type=Path, metavar="DATA.npz", help="an array for each input by name, and the target")
    add("-o", "--output", type=Path, metavar="TUNED.onnx", help="default: the model's name, with .tuned.onnx")
    add("--target", default="target", metavar="NAME", help="the array to learn (default: target)")
    add("--loss", choices=LOSS_NAMES, help="default: cross_entropy")
    add("--loss-output", metavar="NAME", help="the output that the loss takes (default: the first)")
    add("--class-axis", type=int, metavar="N", help="of the logits (default: the last)")
    add("--optimizer", choices=OPTIMIZER_NAMES, help="default: sgd")
    add("--learning-rate", type=float, metavar="RATE", help="default: 0.001")
    add("--momentum", type=float, help="for sgd (default: 0)")
    add("--train", action="append", metavar="PATTERN", help="only these weights; may be repeated")
    add("--freeze", action="append", metavar="PATTERN", help="not these weights; may be repeated")
    add("--list-weights", action=_ListWeights, nargs=0, const=data, help="print those that would be trained")
    add("--epochs", type=count, default=1, metavar="N", help="in all, when resuming too (default: 1)")
    add("--batch-size", type=count, metavar="N", help=f"default: the model's own, or {_BATCH_SIZE}")
    add("--seed", type=partial(count, least=0), default=0, metavar="N", help="for shuffling (default: 0)")
    add(
        "--checkpoint", type=Path, metavar="FILE", help="saved as the run goes, and resumed from if it exists"
    )
    add("--checkpoint-every", type=count, metavar="STEPS", help="default: after each epoch")


def run(arguments: Namespace) -> int:
    from dataflow_rt.training.epochs import Batches, read_examples

    if arguments.list_weights:
        _list_weights(arguments)
        return 0
    output = arguments.output or Path(f"{Path(arguments.model).stem}.tuned.onnx")
    _check_paths(arguments, output)
    inputs, target = read_examples(arguments.data, arguments.target)
    options = {name: value for name in _TRAINER_OPTIONS if (value := getattr(arguments, name)) is not None}
    options |= compile_options(arguments)
    with dfrt.Trainer(arguments.model, output=arguments.loss_output, **options) as trainer:
        trainer.check_export()
        fixed = next((x.shape[0] for x in trainer.inputs if x.shape and isinstance(x.shape[0], int)), None)
        size = arguments.batch_size or fixed or _BATCH_SIZE
        batches = Batches(inputs, target, size, arguments.seed, drops_rest=fixed is not None)
        if not batches.per_epoch:
            raise dfrt.InputError(f"the model takes batches of {size}, and there are {len(target)} examples")
        _train(trainer, batches, arguments)
        trainer.export(output)
    print(f"Wrote {output}")
    return 0


def _list_weights(arguments: Namespace) -> None:
    """With no step compiled, so that it also helps where an operator has no gradient."""
    from dataflow_rt.training.weights import choose_weights, load_trainable

    chosen = choose_weights(load_trainable(arguments.model), arguments.train, arguments.freeze or ())
    for name, weight in chosen.items():
        print(f"{name}: {weight.type.dtype}{list(weight.type.shape)}")


def _check_paths(arguments: Namespace, output: Path) -> None:
    """Only the model may be replaced, and only by the tuned one."""
    check_writable(output, arguments.data)
    if arguments.checkpoint:
        check_writable(arguments.checkpoint, arguments.data, output, arguments.model)
    elif arguments.checkpoint_every:
        raise dfrt.Error("--checkpoint-every needs --checkpoint")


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
