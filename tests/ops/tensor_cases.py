"""Random uses of the tensor operators, over named sizes. Some are invalid for some sizes, on purpose."""

from dataclasses import dataclass, field

import numpy as np

from dataflow_rt.ir.dims import Sym, evaluate, product, symbol
from dataflow_rt.ir.types import TensorType

BATCH, LENGTH = symbol("batch"), symbol("length")
END, BEGINNING = 2**63 - 1, -(2**63)


@dataclass
class Data:
    """An input whose values are not known to the rules. Few distinct ones, so that there are ties."""

    shape: list
    dtype: str = "float32"
    low: int = -3
    high: int = 3

    def type(self):
        return TensorType(np.dtype(self.dtype), tuple(self.shape))

    def value(self, sizes, rng):
        shape = [evaluate(dim, sizes) for dim in self.shape]
        # Reversed strides, since operators must take any.
        values = np.array(rng.integers(self.low, self.high + 1, shape[::-1]), self.dtype).T
        values.flags.writeable = False
        return values


@dataclass
class Sizes:
    """An integer input that the rules know, as numbers or as expressions of sizes."""

    contents: object

    def type(self):
        contents = np.array(self.contents, object)
        if any(isinstance(dim, Sym) for dim in contents.flat):
            return TensorType(np.dtype(np.int64), contents.shape, symbolic=contents)
        return TensorType.of(contents.astype(np.int64))

    def value(self, sizes, rng):
        contents = np.array(self.contents, object)
        return np.array([evaluate(dim, sizes) for dim in contents.flat], np.int64).reshape(contents.shape)


@dataclass
class Case:
    inputs: list
    attributes: dict = field(default_factory=dict)
    outputs: int = 1


def _shape(r, least_rank=1):
    shape = r.choices([1, 2, 3, 4, LENGTH], k=r.randint(least_rank, 4))
    shape[r.randrange(len(shape))] = r.choice([BATCH, BATCH, BATCH, 2 * BATCH, BATCH * LENGTH, 2])
    return shape


def _axis(r, shape):
    return r.randrange(-len(shape), len(shape))


def _axes(r, rank):
    return [axis - rank * r.randint(0, 1) for axis in r.sample(range(rank), r.randint(1, rank))]


def _flags(r, *names):
    return {name: r.randint(0, 1) for name in names}


def _replaced(shape, axis, size):
    return [size if i == axis % len(shape) else dim for i, dim in enumerate(shape)]


def _broadcastable(r, shape):
    return [r.choice([dim, dim, dim, 1, 2]) for dim in shape[r.randint(0, len(shape)) :]]


def _expression(r):
    return r.choice([BATCH, LENGTH, LENGTH + 1, LENGTH - 2, -LENGTH, 2 * LENGTH, -2, -1, 0, 1, 3])


def _binary(r):
    if r.random() < 0.5:
        return Case([Sizes([_expression(r), _expression(r)]), Sizes(_expression(r))])
    shape, dtype = _shape(r), r.choice(["float32", "int32"])
    return Case(
        [Data(shape, dtype, -9, 9), Data(_broadcastable(r, shape), dtype, *r.choice([(1, 3), (-3, -1)]))]
    )


def _mod(r):
    inputs = _binary(r).inputs
    return Case(inputs, {"fmod": int(inputs[0].type().dtype.kind == "f" or r.random() < 0.5)})


def _where(r):
    shape = _shape(r)
    return Case([Data(_broadcastable(r, shape), "bool", 0, 1), Data(shape), Data(_broadcastable(r, shape))])


def _reshape(r):
    def grouped(factors):
        cut, other = sorted(r.choices(range(len(factors) + 1), k=2))
        return [product(factors[:cut]), product(factors[cut:other]), product(factors[other:])]

    factors = r.sample([BATCH, LENGTH, 2, 3], 4)
    shape, target = grouped(factors), grouped(r.choice([factors, r.sample(factors, 4)]))
    if copies := target[0] == shape[0] and r.random() < 0.5:
        target[0] = 0
    if r.random() < 0.5:
        target[r.randrange(3)] = -1
    return Case([Data(shape), Sizes(target)], {"allowzero": int(not copies)})


def _squeeze(r):
    shape = _shape(r)
    shape.insert(axis := r.randint(0, len(shape)), 1)
    return Case([Data(shape), *r.choice([[], [Sizes([axis])], [Sizes([_axis(r, shape)])]])])


def _slice(r):
    shape = _shape(r)
    axes = _axes(r, len(shape))[:2]
    starts = [r.choice([_expression(r), 0, -9, END]) for _ in axes]
    steps = r.choices([1, 1, 1, 2, -1, -2], k=len(axes))
    ends = [r.choice([_expression(r), 9, -9, END if step > 0 else BEGINNING]) for step in steps]
    return Case([Data(shape), Sizes(starts), Sizes(ends), Sizes(axes), Sizes(steps)])


def _split(r):
    shape = _shape(r)
    axis, count = _axis(r, shape), r.randint(1, 3)
    if r.random() < 0.5:
        return Case([Data(shape)], {"axis": axis, "num_outputs": count}, count)
    return Case([Data(shape), Sizes([1, shape[axis] - 1])], {"axis": axis}, 2)


def _concat(r):
    shape = _shape(r)
    axis = _axis(r, shape)
    other = _replaced(shape, r.choice([axis, axis, 0]), r.choice([0, 2, shape[axis]]))
    return Case([Data(shape), Data(other)], {"axis": axis})


def _pad(r):
    shape = _shape(r)
    axes, mode = _axes(r, len(shape)), r.choice(["constant", "constant", "edge", "reflect", "wrap"])
    pads = r.choices([0, 0, 0, 1, 2] + [-1] * (mode == "constant"), k=2 * len(axes))
    return Case([Data(shape), Sizes(pads), Data([]), Sizes(axes)], {"mode": mode})


def _tile(r):
    shape = _shape(r)
    return Case([Data(shape), Sizes(r.choices([1, 1, 1, 2, 0, BATCH], k=len(shape)))])


def _indices(shape):
    return Data(shape, "int64", -2, 1)


def _gather(r):
    shape = r.choice([_shape(r), [3, 2]])
    return Case([Data(shape), _indices(r.choice([[], [2], [BATCH], [3, BATCH]]))], {"axis": _axis(r, shape)})


def _gather_elements(r):
    shape = r.choice([_shape(r), [3, 2]])
    axis = _axis(r, shape)
    picked = _replaced(_replaced(shape, 0, r.choice([1, shape[0]])), axis, r.choice([1, 3, BATCH]))
    return Case([Data(shape), _indices(picked)], {"axis": axis})


def _gather_nd(r):
    shape = r.choice([_shape(r, 2), [3, 2, 4]])
    batch_dims = r.randint(0, 1)
    picked = [*shape[:batch_dims], *r.choice([[], [2], [BATCH]]), r.randint(1, len(shape) - batch_dims)]
    return Case([Data(shape), _indices(picked)], {"batch_dims": batch_dims})


def _scatter_elements(r):
    case = _gather_elements(r)
    reduction = {"reduction": r.choice(["add", "mul", "max", "min"])}
    return Case([*case.inputs, Data(case.inputs[1].shape)], case.attributes | reduction)


def _scatter_nd(r):
    shape, reduction = _shape(r), r.choice(["none", "add", "mul", "max"])
    depth, count = r.randint(1, len(shape)), 1 if reduction == "none" else r.choice([3, BATCH])
    inputs = [Data(shape), _indices([count, depth]), Data([count, *shape[depth:]])]
    return Case(inputs, {"reduction": reduction})


def _tensor_scatter(r):
    inputs = [Data([BATCH, 2, 4, 3]), Data([BATCH, 2, LENGTH, 3]), Data([BATCH], "int64", 0, 2)]
    return Case(inputs[: r.randint(2, 3)], {"mode": r.choice(["linear", "circular"])})


def _reduce(r):
    shape = _shape(r)
    axes = r.choice([[], [Sizes(_axes(r, len(shape)))], [Sizes([_axis(r, shape)])]])
    return Case([Data(shape), *axes], _flags(r, "keepdims", "noop_with_empty_axes"))


def _along(*flags, extra=lambda r: [], outputs=1):
    def case(r):
        shape = _shape(r)
        return Case([Data(shape), *extra(r)], {"axis": _axis(r, shape), **_flags(r, *flags)}, outputs)

    return case


def _running(r):
    shape = _shape(r)
    return Case([Data(shape), Sizes(_axis(r, shape))], _flags(r, "exclusive", "reverse"))


def _blocks(r):
    shape = r.sample([BATCH * 4, 4, 8, LENGTH * 4], 4)
    return Case([Data(shape)], {"blocksize": 2, **r.choice([{}, {"mode": "CRD"}])})


def _reverse_sequence(r):
    shape, axis = _shape(r, 2), r.randint(0, 1)
    return Case(
        [Data(shape), Data([shape[axis]], "int64", 1, 2)], {"batch_axis": axis, "time_axis": 1 - axis}
    )


def _einsum(r):
    sizes = dict(zip("abcd", r.sample([BATCH, LENGTH, 2, 3], 4), strict=True))
    equation = r.choice(["abc,acd->abd", "ab,bc", "ab,ab->a", "aab->ba", "abc->c", "a,b->ba", "ab,bc,cd->ad"])
    inputs = [Data([sizes[label] for label in term]) for term in equation.split("->")[0].split(",")]
    if "->" in equation and "a" in equation.split("->")[1] and "aa" not in equation and r.random() < 0.5:
        equation = "ab,bc,cd->ad" if equation.count(",") == 2 else equation.replace("a", "...")
    return Case(inputs, {"equation": equation})


CASES = {
    **dict.fromkeys(["Add", "Sub", "Mul", "Div", "Min", "Max", "Equal", "Less", "GreaterOrEqual"], _binary),
    **dict.fromkeys(["ReduceSum", "ReduceProd", "ReduceMean", "ReduceMax", "ReduceMin"], _reduce),
    **dict.fromkeys(["ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSumExp"], _reduce),
    **dict.fromkeys(["ArgMax", "ArgMin"], _along("keepdims", "select_last_index")),
    **dict.fromkeys(["CumSum", "CumProd"], _running),
    **dict.fromkeys(["DepthToSpace", "SpaceToDepth"], _blocks),
    "Compress": _along(extra=lambda r: [Data([2], "bool", 0, 1)]),
    "Concat": _concat,
    "ConstantOfShape": lambda r: Case([Sizes(_shape(r))]),
    "Det": lambda r: Case([Data(r.choice([[BATCH, 2, 2], [BATCH, BATCH], [2, 3]]))]),
    "Einsum": _einsum,
    "Expand": lambda r: Case([Data(_broadcastable(r, shape := _shape(r))), Sizes(_broadcastable(r, shape))]),
    "Flatten": _along(),
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Mod": _mod,
    "NonZero": lambda r: Case([Data(_shape(r))]),
    "OneHot": lambda r: Case(
        [Data(shape := _shape(r), "int64"), Sizes(2), Data([2])], {"axis": _axis(r, shape)}
    ),
    "PRelu": lambda r: Case([Data(shape := _shape(r)), Data(_broadcastable(r, shape))]),
    "Pad": _pad,
    "Range": lambda r: Case([Sizes(_expression(r)), Sizes(_expression(r)), Sizes(r.choice([1, 2, -1, -3]))]),
    "Reshape": _reshape,
    "ReverseSequence": _reverse_sequence,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "Shape": lambda r: Case([Data(_shape(r))], {"start": r.randint(-5, 5), "end": r.randint(-5, 5)}),
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "TensorScatter": _tensor_scatter,
    "Tile": _tile,
    "TopK": _along("largest", extra=lambda r: [Sizes([r.choice([0, 1, 1, 2, LENGTH])])], outputs=2),
    "Transpose": lambda r: Case(
        [Data(shape := _shape(r))], {"perm": r.sample(range(len(shape)), len(shape))}
    ),
    "Trilu": lambda r: Case([Data(_shape(r, 2)), Sizes(r.randint(-5, 5))], _flags(r, "upper")),
    "Unique": _along("sorted", outputs=4),
    "Unsqueeze": lambda r: Case([Data(shape := _shape(r)), Sizes([_axis(r, [*shape, 1])])]),
    "Where": _where,
}
