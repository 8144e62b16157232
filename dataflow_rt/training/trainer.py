"""`Trainer`: a compiled step, and the state that passes from each step to the next."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from threading import Lock
from typing import Any, Self

import numpy as np

from dataflow_rt.errors import DivergenceError, Error
from dataflow_rt.ir.graph import Graph
from dataflow_rt.ir.types import Array
from dataflow_rt.lowering.binding import signature_of
from dataflow_rt.lowering.mapped_file import return_freed_memory
from dataflow_rt.runtime.compiler import compile
from dataflow_rt.runtime.interface import TensorInfo, check_shapes, in_model_order
from dataflow_rt.runtime.report import MemoryPlan
from dataflow_rt.scheduler.memory import HOST
from dataflow_rt.training.checkpoints import Header, frozen_digest, read_checkpoint, write_checkpoint
from dataflow_rt.training.losses import make_loss
from dataflow_rt.training.optimizers import checked_number, make_optimizer
from dataflow_rt.training.step import build_step
from dataflow_rt.training.weights import choose_weights, load_trainable, make_template


class Trainer:
    """Fine-tunes anything that `load` takes. A step either happens whole, or changes nothing.

    `train` and `freeze` are names of weights, or patterns such as "classifier.*". The loss takes the
    first `output` unless another is named. Other keywords are those of `compile`.
    """

    def __init__(
        self,
        source: Any,
        loss: str = "cross_entropy",
        optimizer: str = "sgd",
        learning_rate: float = 0.001,
        *,
        momentum: float = 0.0,
        betas: Sequence[float] = (0.9, 0.999),
        epsilon: float = 1e-8,
        train: str | Sequence[str] | None = None,
        freeze: str | Sequence[str] = (),
        output: str | None = None,
        class_axis: int | None = None,
        **options: Any,
    ) -> None:
        self.learning_rate = checked_number("learning_rate", learning_rate)
        self._optimizer = make_optimizer(optimizer, momentum, betas, epsilon)
        if options.get("precision") in ("float16", "bfloat16"):
            raise Error("training needs precision float32 or tf32, since small updates vanish in 16 bits")
        graph = load_trainable(source)
        chosen = choose_weights(graph, None if train is None else _listed(train), _listed(freeze))
        self._template = template = make_template(graph, chosen)
        self._loss, forward = make_loss(loss, template.graph, output, class_axis)
        step = build_step(template, forward, self._loss, self._optimizer)
        self._model = compile(step, **{"executor": "linear", **options})
        crossing = self._model.engine.crossing
        self._memory = crossing.device if crossing else HOST
        self._interface = replace(graph, outputs=(), output_names=(), operations=())
        self.inputs = tuple(TensorInfo.of(x.name, x) for x in graph.inputs)
        self.weight_names = tuple(chosen)

        self._slots = [(kind, w) for w in template.weights for kind in ("weight", *self._optimizer.slots)]
        first = {f"weight/{name}": x.type.contents for name, x in chosen.items()}
        self._lock = Lock()
        # One value, so that Ctrl-C cannot come between the count and the state.
        self._progress = 0, self._stored(first)
        nbytes = sum(value.nbytes for value in first.values())
        del graph, chosen, first
        return_freed_memory(nbytes)

    @property
    def steps(self) -> int:
        """How many steps have been taken, those before a checkpoint included."""
        return self._progress[0]

    @property
    def weights(self) -> dict[str, np.ndarray]:
        """A copy of each weight that is trained, by name."""
        pairs = zip(self._slots, self._progress[1], strict=True)
        return {w.name: self._shown(value, w.back).copy() for (kind, w), value in pairs if kind == "weight"}

    def step(self, inputs: Mapping[str, Any], target: Any) -> float:
        """Learn from one batch, and return its mean loss from before the update."""
        with self._lock:
            steps, state = self._progress
            names = (info.name for info in self._model.inputs)
            values = self._values(inputs, target, steps, state)
            loss, check, *state = self._model.run(dict(zip(names, values, strict=True))).values()
            loss, check = (float(self._memory.access(number)) for number in (loss, check))
            if not math.isfinite(loss + check):
                what = "an update is not finite" if math.isfinite(loss) else f"the loss is {loss}"
                raise DivergenceError(
                    f"{what} at step {steps + 1}, so the weights are as they were before it; "
                    "lower the learning rate, or look for NaN and infinity in the batch"
                )
            self._progress = steps + 1, state
        return loss + 0.0  # Never a negative zero.

    def plan(self, inputs: Mapping[str, Any], target: Any) -> MemoryPlan:
        """The memory that a step on a batch like this takes, beside the weights and the optimiser's state."""
        values = self._values(inputs, target, *self._progress)
        return self._model.plan({x.name: v.shape for x, v in zip(self._model.inputs, values, strict=True)})

    def graph(self) -> Graph:
        """The model with its present weights, for `compile`."""
        return self._template.filled(self.weights)

    def export(self, path: str | PathLike[str]) -> None:
        """Write the model as ONNX. The file is replaced whole or not at all, so it may be the source."""
        from dataflow_rt.frontends.onnx.writer import write_model

        write_model(self.graph(), Path(path))

    def check_export(self) -> None:
        """Raise now what `export` would, if the model has an operator that ONNX lacks."""
        from dataflow_rt.frontends.onnx.exporter import export_model

        export_model(self._template.graph)

    def save_checkpoint(self, path: str | PathLike[str], notes: Mapping[str, Any] | None = None) -> None:
        """Write the weights, the optimiser's state and the count of steps, with any `notes` as JSON."""
        steps, state = self._progress
        header = Header(frozen_digest(self._template.graph), self._optimizer.name, steps, dict(notes or {}))
        pairs = zip(self._slots, state, strict=True)
        write_checkpoint(
            Path(path), header, {f"{kind}/{w.name}": self._shown(x, w.back) for (kind, w), x in pairs}
        )

    def load_checkpoint(self, path: str | PathLike[str]) -> dict[str, Any]:
        """Go on from a checkpoint, and return its notes. The learning rate stays this trainer's."""
        header, arrays = read_checkpoint(Path(path))
        wanted = {f"{kind}/{w.name}": (w.operand.type.dtype, w.operand.type.shape) for kind, w in self._slots}
        found = dict(zip(arrays, signature_of(list(arrays.values())), strict=True))
        advice = "make the trainer with the model and the options that wrote it"
        if header.optimizer != self._optimizer.name:
            raise Error(f"{path} is for {header.optimizer}, and this is {self._optimizer.name}; {advice}")
        if odd := [name for name in {**wanted, **found} if wanted.get(name) != found.get(name)]:
            raise Error(f"{path} and this trainer differ in {odd[0]!r}; {advice}")
        if header.model != frozen_digest(self._template.graph):
            raise Error(f"{path} is for a model with other operators or frozen weights; {advice}")
        if bad := [name for name, array in arrays.items() if not np.isfinite(array).all()]:
            raise Error(f"{path} is damaged: {bad[0]!r} is not finite")
        with self._lock:
            self._progress = header.steps, self._stored(arrays)
        return header.notes

    def close(self) -> None:
        """Free the compiled step. The weights can still be read, saved and exported."""
        self._model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Trainer: {len(self.weight_names)} weights, {self._optimizer.name}, {self.steps} steps>"

    def _values(self, inputs: Mapping[str, Any], target: Any, steps: int, state: list[Array]) -> list[Array]:
        """The step's inputs in order. The caller's are checked here, so that errors speak of the model."""
        graph, convert = self._interface, self._model.engine.convert_input
        given = list(map(convert, graph.inputs, in_model_order(graph, inputs)))
        shapes = [getattr(value, "shape", None) for value in given]
        check_shapes(graph, shapes)
        feeds = self._loss.feeds(self._memory.access(target), graph.named_sizes(shapes))
        numbers = self._optimizer.numbers(checked_number("learning_rate", self.learning_rate), steps + 1)
        return [*given, *state, *feeds, *map(np.asarray, numbers)]

    def _stored(self, arrays: Mapping[str, np.ndarray]) -> list[Array]:
        """The state in the backend's memory, with zeros for the slots that are not given."""
        state = []
        for kind, weight in self._slots:
            array, type_ = arrays.get(f"{kind}/{weight.name}"), weight.operand.type
            array = np.zeros([*map(int, type_.shape)], type_.dtype) if array is None else array
            state.append(self._memory.adopt(array.transpose(weight.order).copy()))
        return state

    def _shown(self, value: Array, order: Sequence[int]) -> np.ndarray:
        return self._memory.access(value).transpose(order)


def _listed(patterns: str | Sequence[str]) -> list[str]:
    names = [patterns] if isinstance(patterns, str) or not isinstance(patterns, Iterable) else list(patterns)
    if not all(isinstance(name, str) for name in names):
        raise Error(f"train and freeze take names or patterns of weights, not {patterns!r}")
    return names
