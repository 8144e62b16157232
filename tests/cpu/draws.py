"""Random operands and attributes for kernel tests."""

import numpy as np

ACTIVATIONS = [
    ("Relu", (), {}),
    ("Clip", (-0.5, 0.75), {}),
    ("Clip", (None, 0.25), {}),
    ("LeakyRelu", (), {"alpha": 0.1}),
    ("Sigmoid", (), {}),
    ("HardSigmoid", (), {"alpha": 0.3, "beta": 0.4}),
    ("Tanh", (), {}),
    ("Gelu", (), {}),
    ("Gelu", (), {"approximate": "tanh"}),
    ("Swish", (), {"alpha": 1.7}),
    ("HardSwish", (), {}),
]


class Draws:
    """Collects a graph's inputs. Each is stored in a layout of its own, which a view undoes."""

    def __init__(self, seed, builder):
        self.rng, self.builder, self.op = np.random.default_rng(seed), builder, builder.op
        self.inputs = {}

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, probability=0.5):
        return bool(self.rng.random() < probability)

    def number(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def numbers(self, count, low, high):
        return [self.number(low, high) for _ in range(count)]

    def values(self, shape, scale=1.0):
        return np.asarray(self.rng.standard_normal(shape) * scale, np.float32)

    def tensor(self, shape, scale=1.0):
        return self.holding(self.values(shape, scale))

    def weights(self, shape, scale=1.0):
        return self.values(shape, scale) if self.chance(0.7) else self.tensor(shape, scale)

    def holding(self, array):
        """An operand with these contents: plain, or transposed, reversed or cut from a larger one."""
        if array.ndim and self.chance(0.25):
            order = self.pick(self.rng.permutation(array.ndim), np.roll(range(array.ndim), 1))
            return self.op("Transpose", self.holding(array.transpose(order)), perm=np.argsort(order).tolist())
        if array.ndim and self.chance(0.25):
            axis, step = self.number(0, array.ndim - 1), self.pick(-1, 1, 2)
            stored = np.flip(array, axis) if step < 0 else array.repeat(step, axis)
            stored = np.concatenate([stored, stored.take([0], axis)], axis)
            start, stop = (-2, -(1 << 40)) if step < 0 else (0, -1)
            return self.op("Slice", self.holding(stored), [start], [stop], [axis], [step])
        name = f"x{len(self.inputs)}"
        self.inputs[name] = array.copy()
        return self.builder.input(name, array.dtype, array.shape)

    def activated(self, y):
        name, parameters, attributes = self.pick(*ACTIVATIONS)
        return self.op(name, y, *parameters, **attributes)

    def epilogue(self, y):
        if self.chance():  # A residual that is not an input can be overwritten.
            residual = self.tensor(y.type.shape)
            y = self.op("Add", y, self.op("Neg", residual) if self.chance() else residual)
        return self.activated(y) if self.chance(0.7) else y

    def output(self, y):
        """Sometimes as one part of a Concat, so that the kernel writes at strides."""
        if y.type.rank and y.type.dtype == np.float32 and self.chance(0.3):
            axis = self.number(0, y.type.rank - 1)
            shape = [self.number(1, 3) if index == axis else size for index, size in enumerate(y.type.shape)]
            y = self.op("Concat", self.op("Neg", self.tensor(shape)), y, self.tensor(shape), axis=axis)
        self.builder.output("y", y)

    def window(self, rank, pads_within_kernel=False):
        """The sizes of an image and a kernel that fits it, and the attributes."""
        kernel, strides = self.numbers(rank, 1, 5 - rank // 2 * (rank - 1)), self.numbers(rank, 1, 3)
        dilations = self.numbers(rank, 1, 3) if self.chance(0.3) else [1] * rank
        pads = [self.number(0, size - 1 if pads_within_kernel else size + 1) for size in kernel * 2]
        mode = self.pick(*["NOTSET"] * 4, "VALID", "SAME_UPPER", "SAME_LOWER")
        padding = np.add(pads[:rank], pads[rank:]) * (mode == "NOTSET" and not pads_within_kernel)
        least = np.maximum((np.array(kernel) - 1) * dilations + 1 - padding, 1)
        image = (least + self.numbers(rank, 0, 24 // rank)).tolist()
        attributes = {"strides": strides, "dilations": dilations, "auto_pad": mode}
        return image, kernel, attributes | ({"pads": pads} if mode == "NOTSET" else {})
