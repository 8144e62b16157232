"""Seeded graphs of the things that passes, sub-tensors and in-place writes can get wrong together."""

import math

import numpy as np

import dataflow_rt as dfrt
from dataflow_rt.ir.dims import Sym, evaluate, names_in, symbol

BATCH = symbol("batch")
MOST_ELEMENTS = 6000


class RandomGraph:
    """Each move adds a few operations and returns their results, or None if its operand does not suit."""

    def __init__(self, rng, shapes, depth=0):
        self.rng, self.depth = rng, depth
        self.builder = dfrt.GraphBuilder()
        self.op = self.builder.op
        self.values = [self.builder.input(f"x{i}", "float32", shape) for i, shape in enumerate(shapes)]

    def grow(self, count, moves):
        for _ in range(count):
            recent = self.values[-3:] if self.chance(0.6) else self.values
            result = self.pick(moves)(self, self.pick(recent))
            results = result if isinstance(result, tuple) else [result] * (result is not None)
            self.values += [x for x in results if 0 < elements(x) <= MOST_ELEMENTS]

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, probability):
        return self.rng.random() < probability

    def number(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def weights(self, *shape, fan_in=1):
        return (self.rng.standard_normal(shape) / math.sqrt(max(fan_in, 1))).astype(np.float32)

    def parameter(self, *shape, fan_in=1):
        """A constant, or weights that arrive at run time."""
        if self.depth or self.chance(0.7):
            return self.weights(*shape, fan_in=fan_in)
        given = self.builder.input(f"w{len(self.builder.inputs)}", "float32", shape)
        return given if fan_in < 4 else self.op("Mul", given, 1 / math.sqrt(fan_in))

    def axis(self, x):
        return self.number(0, x.type.rank - 1)

    def like(self, x):
        return self.pick([other for other in self.values if other.type.shape == x.type.shape])

    def unary(self, x):
        names = ["Relu", "Neg", "Abs", "Tanh", "Sigmoid", "Erf", "Gelu", "LeakyRelu", "Sin", "Identity"]
        return self.op("Clip", x, -0.5, 1.0) if self.chance(0.1) else self.op(self.pick(names), x)

    def binary(self, x):
        shape = x.type.shape[self.axis(x) :]
        narrower = [1 if isinstance(dim, Sym) or self.chance(0.5) else dim for dim in shape]
        other = self.pick([self.like(x), self.like(x), self.weights(*narrower)])
        name = self.pick(["Add", "Add", "Sub", "Mul", "Max", "Min"])
        if name == "Mul" and not isinstance(other, np.ndarray):  # Bounded, so that rounding stays small.
            other = self.op("Tanh", other)
        return self.op(name, *((x, other) if self.chance(0.5) else (other, x)))

    def centre(self, x):
        return self.op("Sub", x, self.op(self.pick(["ReduceMax", "ReduceMin"]), x, [self.axis(x)]))

    def reduce(self, x):
        axes = sorted({self.axis(x), self.axis(x)})
        keep = int(len(axes) == x.type.rank or self.chance(0.5))
        return self.op(self.pick(["ReduceMean", "ReduceMax"]), x, axes, keepdims=keep)

    def softmax(self, x):
        return self.op("Softmax", x, axis=self.axis(x))

    def normalize(self, x):
        if not isinstance(size := x.type.shape[-1], Sym):
            return self.op("LayerNormalization", x, self.parameter(size), self.weights(size), epsilon=0.5)

    def transpose(self, x):
        return self.op("Transpose", x, perm=self.rng.permutation(x.type.rank).tolist())

    def reshape(self, x):
        shape, axis = x.type.shape, self.axis(x)
        if self.chance(0.5):
            shape = (*shape[:axis], math.prod(shape[axis : axis + 2]), *shape[axis + 2 :])
        elif len(shape) < 5:
            part = next((n for n in (3, 2) if not isinstance(shape[axis], Sym) and shape[axis] % n == 0), 1)
            shape = (*shape[:axis], *[shape[axis] // part, part][:: self.pick([1, -1])], *shape[axis + 1 :])
        target = self.builder.dimensions(shape)
        return target and self.op("Reshape", x, target, allowzero=1)

    def slice(self, x):
        end = 1 << 40
        bounds = self.pick([(-1, -end, -1), (-1, -end, -2), (0, end, 2), (-2, end, 1), (0, 3, 1), (0, 1, 1)])
        start, stop, step = ([bound] for bound in bounds)
        return self.op("Slice", x, start, stop, [self.axis(x)], step)

    def expand(self, x):
        if x.type.rank < 5:
            axis = self.number(0, x.type.rank)
            repeats = [self.number(1, 3) if index == axis else 1 for index in range(x.type.rank + 1)]
            return self.op("Expand", self.op("Unsqueeze", x, [axis]), repeats)

    def split(self, x):
        axis = self.axis(x)
        if not isinstance(size := x.type.shape[axis], Sym) and size > 1:
            first = self.number(1, size - 1)
            return self.builder.add("Split", [x, [first, size - first]], {"axis": axis}, outputs=2)

    def concat(self, x):
        axis = self.axis(x)
        makers = [self.like, self.unary, self.binary, self.softmax]
        parts = [self.pick(makers)(x) for _ in range(self.number(1, 3))]
        if self.chance(0.1):
            parts.insert(self.number(0, len(parts)), self.op("Slice", x, [0], [0], [axis]))
        return (*parts[:1], self.op("Concat", *parts, axis=axis - self.pick([0, x.type.rank])))

    def finish(self, y):
        for move in (self.binary, self.binary, self.unary):
            y = move(y) if self.chance(0.4) else y
            self.values += [y] * (elements(y) <= MOST_ELEMENTS)
        return y

    def matmul(self, x):
        if x.type.rank > 1 and not isinstance(depth := x.type.shape[-1], Sym):
            columns = self.pick([depth, depth, self.number(1, 20)])
            return self.finish_product(self.op("MatMul", x, self.parameter(depth, columns, fan_in=depth)))

    def finish_product(self, y):
        if elements(y) <= MOST_ELEMENTS:
            self.values.append(y)
            return self.finish(y)

    def convolve(self, x):
        if 3 <= x.type.rank <= 5 and not isinstance(channels := x.type.shape[1], Sym):
            spatial, size, group = x.type.rank - 2, self.pick([1, 3]), self.pick([1, 1, channels])
            filters = channels if group > 1 or self.chance(0.5) else self.number(1, 20)
            shape = (filters, channels // group, *[size] * spatial)
            w = self.parameter(*shape, fan_in=math.prod(shape[1:]))
            bias = self.parameter(filters) if self.chance(0.5) else None
            return self.finish_product(
                self.op("Conv", x, w, bias, group=group, pads=[size // 2] * 2 * spatial)
            )

    def pool(self, x):
        if 3 <= x.type.rank <= 5:
            spatial, name = x.type.rank - 2, self.pick(["MaxPool", "AveragePool"])
            return self.op(name, x, kernel_shape=[3] * spatial, pads=[1] * 2 * spatial)

    def attend(self, x):
        if (rank := x.type.rank) > 1 and elements(x) < 600:
            keys = self.op("Transpose", self.like(x), perm=[*range(rank - 2), rank - 1, rank - 2])
            scores = self.op("Mul", self.op("MatMul", x, keys), 0.1)
            return self.op("MatMul", self.op("Softmax", scores), self.like(x))

    def select(self, x):
        """Shapes that depend on data. The data is an input, so that rounding cannot change them."""
        if not self.depth:
            found = self.op(
                "Cast", self.op("NonZero", self.op("Relu", self.values[0])), to=np.dtype("float32")
            )
            rows = self.op("Transpose", self.op("Pad", found, [0, 0, 0, 1]))
            y = self.op("MatMul", rows, self.parameter(self.values[0].type.rank, 5, fan_in=50))
            y = self.op("Conv", self.op("Unsqueeze", self.unary(y), [2]), self.weights(3, 5, 1, fan_in=5))
            self.builder.output(f"dynamic{len(self.builder.outputs)}", self.pick([y, rows]))
            return self.op("Add", x, self.op("ReduceMean", y, keepdims=0))

    def branch(self, x):
        if self.depth < 2:
            bodies = {name: self.body(x.type.shape) for name in ("then_branch", "else_branch")}
            first = self.op("Gather", self.op("Reshape", self.builder.inputs[0], [-1]), 0)
            # Inside a branch nothing is an exact input, so the condition there is a constant.
            known = self.depth or self.chance(0.2)
            return self.op(
                "If", np.array(self.chance(0.5)) if known else self.op("Less", first, 0), x, **bodies
            )

    def body(self, shape):
        inner = RandomGraph(self.rng, [shape], self.depth + 1)
        inner.grow(self.number(0, 5), MOVES)
        inner.builder.output("result", inner.like(inner.values[0]))
        return inner.builder.build()


def elements(x):
    return math.prod(evaluate(dim, dict.fromkeys(names_in([dim]), 4)) for dim in x.type.shape)


def _moves(names):
    return [getattr(RandomGraph, name) for name in names.split()]


VIEWS = _moves("transpose reshape reshape slice expand split concat unary unary binary")
PRODUCTS = _moves("matmul convolve pool attend normalize softmax concat unary binary")
MOVES = VIEWS + PRODUCTS + _moves("centre reduce")
DYNAMIC = MOVES + _moves("select branch branch")


def random_graph(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.choice([1, 2, 3, 4, 6, 17], rng.integers(1, 4), p=[0.1, 0.2, 0.2, 0.2, 0.2, 0.1]).tolist()
    shape = (BATCH if seed % 4 else 2, *sizes)
    maker = RandomGraph(rng, [shape] * rng.integers(1, 3))
    maker.grow(maker.number(1, 24), maker.pick([VIEWS, PRODUCTS, MOVES, MOVES, DYNAMIC]))
    outputs = [maker.values[-1], *(maker.pick(maker.values) for _ in range(maker.number(0, 4)))]
    if maker.chance(0.1):
        outputs.append(maker.builder.constant(maker.weights(3, 2)))
    for index, output in enumerate(outputs):
        maker.builder.output(f"y{index}", output)
    return maker.builder.build()


def random_inputs(graph, batch, seed):
    rng = np.random.default_rng([seed, batch])
    shapes = {x.name: [evaluate(dim, {"batch": batch}) for dim in x.type.shape] for x in graph.inputs}
    return {name: rng.standard_normal(shape).astype(np.float32) for name, shape in shapes.items()}
