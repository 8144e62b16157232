"""RNN, GRU and LSTM. The inputs of all time steps are projected in one product, and then a cell steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np

from dataflow_rt.ir.dims import Dim, Shape
from dataflow_rt.ir.types import Array, TensorType
from dataflow_rt.ops import activations as functions
from dataflow_rt.ops.elements import float_dtype, integer_dtype, promote
from dataflow_rt.ops.matmul import matrix_product
from dataflow_rt.ops.registry import Compute, Namespace, operator
from dataflow_rt.ops.rules import (
    BatchAxes,
    batch_at,
    require_choice,
    require_indices,
    require_rank,
    require_shape,
)

_Activation: TypeAlias = Callable[[Array], Array]
# Takes one step's projected input and the states, and gives the next states, the hidden one first.
_Step: TypeAlias = Callable[..., tuple[Array, ...]]

# Each function, and the defaults of the parameters that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Array], dict[str, float]]] = {
    "relu": (functions.relu, {}),
    "tanh": (lambda xp, x: xp.tanh(x), {}),
    "sigmoid": (functions.sigmoid, {}),
    "affine": (lambda xp, x, alpha, beta: alpha * x + beta, {"alpha": 1.0, "beta": 0.0}),
    "leakyrelu": (functions.leaky_relu, {"alpha": 0.01}),
    "thresholdedrelu": (functions.thresholded_relu, {"alpha": 1.0}),
    "scaledtanh": (lambda xp, x, alpha, beta: alpha * xp.tanh(beta * x), {"alpha": 1.0, "beta": 1.0}),
    "hardsigmoid": (functions.hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
    "elu": (functions.elu, {"alpha": 1.0}),
    "softsign": (functions.softsign, {}),
    "softplus": (functions.softplus, {}),
}
_DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


@dataclass(frozen=True)
class _Layer:
    """What tells the three operators apart, and the rules that follow from it."""

    gates: int
    states: int
    default_activations: tuple[str, ...]

    def shapes(
        self,
        x: TensorType,
        w: TensorType,
        r: TensorType,
        b: TensorType | None = None,
        lengths: TensorType | None = None,
        initial_h: TensorType | None = None,
        initial_c: TensorType | None = None,
        peepholes: TensorType | None = None,
        *,
        direction: str,
        hidden_size: int | None,
        layout: int,
    ) -> list[Shape]:
        require_rank("X", x, 3)
        require_rank("R", r, 3)
        steps, batch = x.shape[1::-1] if layout else x.shape[:2]
        ways, hidden = len(_DIRECTIONS[direction]), r.shape[2] if hidden_size is None else hidden_size
        state = (batch, ways, hidden) if layout else (ways, batch, hidden)
        require_shape("W", w, (ways, self.gates * hidden, x.shape[2]))
        require_shape("R", r, (ways, self.gates * hidden, hidden))
        require_shape("B", b, (ways, 2 * self.gates * hidden))
        require_shape("sequence_lens", lengths, (batch,))
        require_shape("initial_h", initial_h, state)
        require_shape("initial_c", initial_c, state)
        require_shape("P", peepholes, (ways, 3 * hidden))
        return [(batch, steps, ways, hidden) if layout else (steps, *state), *[state] * self.states]

    def dtype(
        self, *inputs: TensorType | None, activations: Sequence[str] | None, direction: str, layout: int
    ) -> np.dtype | None:
        require_choice("direction", direction, *_DIRECTIONS)
        require_choice("layout", layout, 0, 1)
        self.activation_names(activations, direction)
        integer_dtype(*inputs[4:5])
        return float_dtype(*inputs[:4], *inputs[5:])

    def rows(self, axes: BatchAxes, *inputs: TensorType | None, layout: int) -> bool:
        axis = 0 if layout else 1
        return batch_at(axis, None, None, None, 0, axis, axis)(axes, *inputs)

    def flops(self, x: TensorType, w: TensorType, r: TensorType, *_: TensorType | None) -> Dim:
        return 2 * self.gates * (x.shape[2] + r.shape[2])

    def define(self, name: str) -> Callable[[Compute], Compute]:
        return operator(name, shape=self.shapes, dtype=self.dtype, rows=self.rows, flops=self.flops)

    def activation_names(self, given: Sequence[str] | None, direction: str) -> list[str]:
        wanted = self.default_activations * len(_DIRECTIONS[direction])
        # RNN's own default lists two, whatever the direction.
        if given and len(given) not in (len(wanted), 2 * len(self.default_activations)):
            raise ValueError(f"it needs {len(wanted)} activations, and has {len(given)}")
        names = [name.lower() for name in given or wanted]
        for name in names:
            require_choice("an activation", name, *_ACTIVATIONS)
        return names

    def run(
        self,
        xp: Namespace,
        make_step: Callable[..., tuple[Array, _Step]],
        inputs: Sequence[Array],
        names: Sequence[str] | None,
        alphas: Sequence[float] | None,
        betas: Sequence[float] | None,
        direction: str,
        hidden_size: int | None,
        layout: int,
    ) -> tuple[Array, ...]:
        """`make_step(way, r, wb, rb, *activations)` gives one direction's projection bias and its step."""
        self.shapes(*inputs, direction=direction, hidden_size=hidden_size, layout=layout)
        arrays: list[Array] = [None if t is None else promote(xp.asarray(t)) for t in inputs]
        x, w, r, b, lengths, *initial = arrays[: 5 + self.states]
        if layout:
            x, initial = x.swapaxes(0, 1), [None if t is None else t.swapaxes(0, 1) for t in initial]
        state_shape = (len(w), x.shape[1], r.shape[2])
        y = xp.empty((len(x), *state_shape), x.dtype)
        finals = [xp.zeros(state_shape, x.dtype) if state is None else state.copy() for state in initial]
        b = xp.zeros((len(w), 2 * w.shape[1]), x.dtype) if b is None else b
        if lengths is not None:
            require_indices("sequence_lens", lengths, len(x) + 1)
        chosen = _bind_activations(xp, self.activation_names(names, direction), alphas, betas)
        count = len(self.default_activations)
        for way, backwards in enumerate(_DIRECTIONS[direction]):
            own = chosen[way * count : (way + 1) * count]
            bias, step = make_step(way, r[way], *xp.split(b[way], 2), *own)
            projected = matrix_product(xp, x, w[way].T)
            projected += bias
            states = _scan(
                xp, step, projected, [final[way] for final in finals], lengths, backwards, y[:, way]
            )
            for final, state in zip(finals, states, strict=True):
                final[way] = state
        if layout:
            y, finals = y.transpose(2, 0, 1, 3), [final.swapaxes(0, 1) for final in finals]
        return tuple(result.astype(inputs[0].dtype, copy=False) for result in (y, *finals))


def _bind_activations(
    xp: Namespace, names: Sequence[str], alphas: Sequence[float] | None, betas: Sequence[float] | None
) -> list[_Activation]:
    """Only the functions that take a parameter use up one from its list."""
    given = {"alpha": iter(alphas or ()), "beta": iter(betas or ())}
    return [
        partial(function, xp, **{name: next(given[name], default) for name, default in defaults.items()})
        for function, defaults in map(_ACTIVATIONS.__getitem__, names)
    ]


def _scan(
    xp: Namespace,
    step: _Step,
    projected: Array,
    states: Sequence[Array],
    lengths: Array,
    backwards: bool,
    y: Array,
) -> Sequence[Array]:
    """Fill `y` and give the last states. Past its length a row keeps its state, and its output is 0."""
    shortest = len(y) if lengths is None else min(lengths.tolist(), default=0)
    for time in reversed(range(len(y))) if backwards else range(len(y)):
        following = step(projected[time], *states)
        if time < shortest:
            states, y[time] = following, following[0]
        else:
            active = (time < lengths)[:, None]
            states = [xp.where(active, new, old) for new, old in zip(following, states, strict=True)]
            y[time] = xp.where(active, following[0], 0)
    return states if shortest or lengths is None else [xp.where(lengths[:, None] > 0, s, 0) for s in states]


def _clipped(xp: Namespace, x: Array, clip: float | None) -> Array:
    return x if clip is None else xp.clip(x, -clip, clip)


_RNN = _Layer(gates=1, states=1, default_activations=("Tanh",))
_GRU = _Layer(gates=3, states=1, default_activations=("Sigmoid", "Tanh"))
_LSTM = _Layer(gates=4, states=2, default_activations=("Sigmoid", "Tanh", "Tanh"))


@_RNN.define("RNN")
def rnn(
    xp: Namespace,
    x: Array,
    w: Array,
    r: Array,
    b: Array = None,
    lengths: Array = None,
    initial_h: Array = None,
    *,
    activation_alpha: Sequence[float] | None = None,
    activation_beta: Sequence[float] | None = None,
    activations: Sequence[str] | None = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> tuple[Array, ...]:
    def make_step(way: int, r: Array, wb: Array, rb: Array, f: _Activation) -> tuple[Array, _Step]:
        return wb + rb, lambda projected, h: (f(_clipped(xp, projected + h @ r.T, clip)),)

    inputs = (x, w, r, b, lengths, initial_h)
    return _RNN.run(
        xp, make_step, inputs, activations, activation_alpha, activation_beta, direction, hidden_size, layout
    )


@_GRU.define("GRU")
def gru(
    xp: Namespace,
    x: Array,
    w: Array,
    r: Array,
    b: Array = None,
    lengths: Array = None,
    initial_h: Array = None,
    *,
    activation_alpha: Sequence[float] | None = None,
    activation_beta: Sequence[float] | None = None,
    activations: Sequence[str] | None = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> tuple[Array, ...]:
    def make_step(
        way: int, r: Array, wb: Array, rb: Array, f: _Activation, g: _Activation
    ) -> tuple[Array, _Step]:
        hidden = r.shape[1]
        gated, proposed = slice(0, 2 * hidden), slice(2 * hidden, None)

        def step(projected: Array, h: Array) -> tuple[Array]:
            gates = f(_clipped(xp, projected[:, gated] + h @ r[gated].T, clip))
            update, reset = gates[:, :hidden], gates[:, hidden:]
            if linear_before_reset:
                recurrent = reset * (h @ r[proposed].T + rb[proposed])
            else:
                recurrent = (reset * h) @ r[proposed].T + rb[proposed]
            candidate = g(_clipped(xp, projected[:, proposed] + recurrent, clip))
            return (candidate + update * (h - candidate),)

        return xp.concatenate([wb[gated] + rb[gated], wb[proposed]]), step

    inputs = (x, w, r, b, lengths, initial_h)
    return _GRU.run(
        xp, make_step, inputs, activations, activation_alpha, activation_beta, direction, hidden_size, layout
    )


@_LSTM.define("LSTM")
def lstm(
    xp: Namespace,
    x: Array,
    w: Array,
    r: Array,
    b: Array = None,
    lengths: Array = None,
    initial_h: Array = None,
    initial_c: Array = None,
    peepholes: Array = None,
    *,
    activation_alpha: Sequence[float] | None = None,
    activation_beta: Sequence[float] | None = None,
    activations: Sequence[str] | None = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
) -> tuple[Array, ...]:
    def make_step(
        way: int, r: Array, wb: Array, rb: Array, f: _Activation, g: _Activation, squash: _Activation
    ) -> tuple[Array, _Step]:
        hidden = r.shape[1]
        peep = None if peepholes is None else promote(xp.asarray(peepholes[way])).reshape(3, 1, hidden)

        def step(projected: Array, h: Array, c: Array) -> tuple[Array, Array]:
            # In the order input, output, forget, cell.
            sums = (projected + h @ r.T).reshape(len(h), 4, hidden).swapaxes(0, 1)
            gates = f(_clipped(xp, sums[:3] if peep is None else sums[:3] + peep * c, clip))
            c = (1 - gates[0] if input_forget else gates[2]) * c + gates[0] * g(_clipped(xp, sums[3], clip))
            # The output gate peeps at the new cell, not the old one.
            output = gates[1] if peep is None else f(_clipped(xp, sums[1] + peep[1] * c, clip))
            return output * squash(c), c

        return wb + rb, step

    inputs = (x, w, r, b, lengths, initial_h, initial_c, peepholes)
    return _LSTM.run(
        xp, make_step, inputs, activations, activation_alpha, activation_beta, direction, hidden_size, layout
    )
