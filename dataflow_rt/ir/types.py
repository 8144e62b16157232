"""What is known of a tensor before it exists."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np

from dataflow_rt.ir.dims import Dim, Shape, Sym, Undecided, product

# A NumPy or CuPy array. Where a model has them, a sequence is a list and an empty optional is None.
Array: TypeAlias = Any
Container: TypeAlias = Literal["", "sequence", "optional", "optional sequence"]


@dataclass(frozen=True, eq=False)
class TensorType:
    """Type, shape and contents, each None where it is not known.

    `symbolic` holds the contents of a small integer tensor that is computed from shapes, as an object
    array of dimensions. Sequences and optionals have no shape; `container` marks them on graph inputs.
    """

    dtype: np.dtype | None = None
    known_shape: Shape | None = None
    value: np.ndarray | None = field(default=None, repr=False)
    symbolic: np.ndarray | None = field(default=None, repr=False)
    container: Container = ""
    is_static: bool = field(init=False, repr=False)
    """Whether memory can be planned for it. Strings are Python objects, so theirs cannot."""

    def __post_init__(self) -> None:
        is_plain = self.dtype is not None and not self.dtype.hasobject
        is_sized = self.known_shape is not None and Sym not in map(type, self.known_shape)
        object.__setattr__(self, "is_static", is_plain and is_sized)

    @staticmethod
    def of(value: np.ndarray) -> TensorType:
        return TensorType(value.dtype, value.shape, value)

    @property
    def shape(self) -> Shape:
        if self.known_shape is None:
            raise Undecided("a tensor's rank")
        return self.known_shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    @property
    def contents(self) -> np.ndarray:
        """The value, concrete or symbolic."""
        contents = self.value if self.value is not None else self.symbolic
        if contents is None:
            raise Undecided("a tensor's contents")
        return contents

    def dims(self) -> list[Dim]:
        """The contents as a flat list of dimensions, as for a shape argument."""
        return self.contents.ravel().tolist()

    def ints(self) -> list[int]:
        """The contents as a flat list of integers, as for a list of axes."""
        return [int(dim) for dim in self.dims()]

    def __str__(self) -> str:
        shape = "..." if self.known_shape is None else ", ".join(map(str, self.known_shape))
        return f"{self.container} {'?' if self.dtype is None else self.dtype}[{shape}]".lstrip()


@dataclass(frozen=True, eq=False)
class Quantization:
    """real = scale * (stored - zero_point), for the whole tensor or for each index along `axis`."""

    scale: np.ndarray
    zero_point: np.ndarray
    axis: int | None = None
