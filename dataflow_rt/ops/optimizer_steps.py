"""The optimisers of `ai.onnx.preview.training`.

After the rate and the step count come all the tensors, then all their gradients, then each kind of state.
The outputs are the new tensors and the new states, grouped in the same way.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from dataflow_rt.ir.types import Array
from dataflow_rt.ops.parameters import read_scalar
from dataflow_rt.ops.registry import Namespace, operator
from dataflow_rt.ops.rules import broadcast_shape, common_dtype


def _for_each_tensor(update: Callable[..., Sequence[Any]], inputs: Sequence[Any], states: int) -> list[Any]:
    count, rest = divmod(len(inputs), 2 + states)
    if rest or not count:
        raise ValueError(f"it needs {2 + states} inputs for each tensor, and has {len(inputs)}")
    results = [update(*inputs[index::count]) for index in range(count)]
    return [result[kind] for kind in range(1 + states) for result in results]


def _optimizer(name: str, states: int) -> Any:
    def for_all_outputs(rule: Callable[..., Any]) -> Callable[..., list[Any]]:
        return lambda *inputs: _for_each_tensor(
            lambda *group: [rule(*group)] * (1 + states), inputs[2:], states
        )

    shape, dtype = for_all_outputs(broadcast_shape), for_all_outputs(common_dtype)
    return operator(f"ai.onnx.preview.training.{name}", shape=shape, dtype=dtype)


def _apply(
    xp: Namespace, update: Callable[..., Any], inputs: Sequence[Array], states: int
) -> tuple[Array, ...]:
    return tuple(_for_each_tensor(lambda *group: update(*xp.broadcast_arrays(*group)), inputs, states))


def _numbers(rate: Array, step: Array) -> tuple[float, int]:
    return float(read_scalar(rate, "the learning rate")), int(read_scalar(step, "the update count"))


@_optimizer("Momentum", states=1)
def momentum(
    xp: Namespace,
    r: Array,
    t: Array,
    *inputs: Array,
    alpha: float,
    beta: float,
    mode: str,
    norm_coefficient: float,
) -> tuple[Array, ...]:
    if mode not in ("standard", "nesterov"):
        raise ValueError(f"mode must be 'standard' or 'nesterov', and is {mode!r}")
    rate, step = _numbers(r, t)

    def update(x: Array, gradient: Array, velocity: Array) -> tuple[Array, ...]:
        gradient = gradient + norm_coefficient * x
        velocity = alpha * velocity + (beta if step > 0 else 1) * gradient
        return x - rate * (velocity if mode == "standard" else gradient + alpha * velocity), velocity

    return _apply(xp, update, inputs, 1)


@_optimizer("Adagrad", states=1)
def adagrad(
    xp: Namespace,
    r: Array,
    t: Array,
    *inputs: Array,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> tuple[Array, ...]:
    rate, step = _numbers(r, t)
    rate /= 1 + step * decay_factor

    def update(x: Array, gradient: Array, squares: Array) -> tuple[Array, ...]:
        gradient = gradient + norm_coefficient * x
        squares = squares + gradient * gradient
        return x - rate * gradient / (xp.sqrt(squares) + epsilon), squares

    return _apply(xp, update, inputs, 1)


@_optimizer("Adam", states=2)
def adam(
    xp: Namespace,
    r: Array,
    t: Array,
    *inputs: Array,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> tuple[Array, ...]:
    rate, step = _numbers(r, t)
    if step > 0:
        rate *= (1 - beta**step) ** 0.5 / (1 - alpha**step)

    def update(x: Array, gradient: Array, mean: Array, squares: Array) -> tuple[Array, ...]:
        gradient = gradient + norm_coefficient * x
        mean = alpha * mean + (1 - alpha) * gradient
        squares = beta * squares + (1 - beta) * gradient * gradient
        return (1 - norm_coefficient_post) * (x - rate * mean / (xp.sqrt(squares) + epsilon)), mean, squares

    return _apply(xp, update, inputs, 2)
