"""The flatbuffer, as plain records. Nothing outside this file follows an offset."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import ml_dtypes
import numpy as np
from circle_schema.v0_10 import circle
from flatbuffers import flexbuffers

from dataflow_rt.errors import ModelError
from dataflow_rt.ir.types import Quantization
from dataflow_rt.ops.parameters import MAX_RANK

# What each type's values are held in. Weights of four bits are widened, and GGML's blocks made float32.
DTYPES: dict[str, Any] = {
    **{name.upper(): name for name in ("float16", "float32", "float64", "complex64", "complex128", "bool")},
    **{f"{sign}INT{bits}": f"{sign}int{bits}".lower() for sign in ("", "U") for bits in (8, 16, 32, 64)},
    **{"BFLOAT16": ml_dtypes.bfloat16, "STRING": object, "INT4": "int8", "UINT4": "uint8"},
    **{"GGML_Q4_0": "float32", "GGML_Q8_0": "float32"},
}
# What the flatbuffers library raises when an offset, a length or a tag is wrong.
_DAMAGE = (struct.error, LookupError, ValueError, TypeError, OverflowError, AssertionError, AttributeError)
_ADVICE = "download or convert it again"


@dataclass(frozen=True, eq=False)
class FileTensor:
    """`signature` has -1 for each free size. `data` is None unless the tensor is a constant."""

    name: str
    kind: str
    shape: tuple[int, ...]
    signature: tuple[int, ...]
    quantization: Quantization | None
    data: np.ndarray | None
    sparsity: Any
    is_variable: bool

    @property
    def dtype(self) -> np.dtype:
        if self.kind not in DTYPES:
            raise ModelError(f"tensor {self.name!r} has the type {self.kind}, which is not supported")
        return np.dtype(DTYPES[self.kind])


@dataclass(frozen=True, eq=False)
class FileOperator:
    """`options` has the schema's field names, or a custom operator's own."""

    kind: str
    inputs: tuple[FileTensor | None, ...]
    outputs: tuple[FileTensor, ...]
    options: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Subgraph:
    name: str
    tensors: tuple[FileTensor, ...]
    inputs: tuple[FileTensor, ...]
    outputs: tuple[FileTensor, ...]
    operators: tuple[FileOperator, ...]


@dataclass(frozen=True)
class Signature:
    """An entry point: a subgraph, and its own names for that subgraph's input tensors, by index."""

    subgraph: int
    inputs: dict[str, int]


@cache
def enum_names(enum: str) -> dict[int, str]:
    members = vars(getattr(getattr(circle, enum), enum))
    return {value: name for name, value in members.items() if not name.startswith("_")}


def enum_name(enum: str, value: int) -> str:
    return enum_names(enum).get(value, f"{enum} {value}")


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as cause:
        raise ModelError(f"the file is damaged or cut short at {what} ({cause}); {_ADVICE}") from cause


def _text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")


def _array(vector: Any) -> np.ndarray:
    """The generated accessors give 0 for a vector that is absent."""
    return vector if isinstance(vector, np.ndarray) else np.empty(0, np.int32)


def _checked(index: int, count: int, what: str) -> int:
    if not 0 <= index < count:
        raise IndexError(f"{what} {index} of {count}")
    return index


class ModelFile:
    """Subgraphs are read when they are first needed, and constants are views of `data`."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._subgraphs: dict[int, Subgraph] = {}
        self._elements_left = len(data)
        with _reading("its header"):
            self._model = circle.Model.Model.GetRootAs(data, 0)

    @cached_property
    def signatures(self) -> dict[str, Signature]:
        with _reading("its signatures"):
            found = {}
            for entry in self._tables(self._model, "SignatureDefs"):
                inputs = {_text(name.Name()): name.TensorIndex() for name in self._tables(entry, "Inputs")}
                found[_text(entry.SignatureKey())] = Signature(entry.SubgraphIndex(), inputs)
            return found

    def subgraph(self, index: int) -> Subgraph:
        if index not in self._subgraphs:
            with _reading(f"subgraph {index}"):
                table = self._model.Subgraphs(_checked(index, self._model.SubgraphsLength(), "subgraph"))
                self._subgraphs[index] = self._subgraph(table)
        return self._subgraphs[index]

    def _spend(self, elements: int) -> None:
        """Offsets may all lead to one long list, which would make a small file take hours to read."""
        self._elements_left -= elements
        if self._elements_left < 0:
            raise ValueError("its lists are longer than the file")

    def _tables(self, table: Any, field: str) -> Iterator[Any]:
        count = getattr(table, f"{field}Length")()
        self._spend(count)
        return map(getattr(table, field), range(count))

    def _pick(self, tensors: Sequence[FileTensor], indices: Any, optional: bool = False) -> tuple[Any, ...]:
        self._spend(len(_array(indices)))
        return tuple(
            None if optional and index == -1 else tensors[_checked(index, len(tensors), "tensor")]
            for index in _array(indices).tolist()
        )

    def _subgraph(self, table: Any) -> Subgraph:
        tensors = tuple(
            self._tensor(each, index) for index, each in enumerate(self._tables(table, "Tensors"))
        )
        return Subgraph(
            _text(table.Name()) or "main",
            tensors,
            self._pick(tensors, table.InputsAsNumpy()),
            self._pick(tensors, table.OutputsAsNumpy()),
            tuple(self._operator(each, tensors) for each in self._tables(table, "Operators")),
        )

    def _tensor(self, table: Any, index: int) -> FileTensor:
        name, kind = _text(table.Name()) or f"tensor_{index}", enum_name("TensorType", table.Type())
        shape, signature = _array(table.ShapeAsNumpy()), _array(table.ShapeSignatureAsNumpy())
        if len(shape) > MAX_RANK or (shape < -1).any():
            raise ValueError(f"tensor {name!r} has an impossible shape")
        signature = np.where(signature < 0, -1, shape) if len(signature) == len(shape) else shape
        sparsity = table.Sparsity()
        if self._data[4:8] == b"CIR0" and table.CompressionType():
            raise ModelError(f"tensor {name!r} is compressed, which is not supported; convert it without")
        return FileTensor(
            name,
            kind,
            tuple(np.abs(shape).tolist()),
            tuple(signature.tolist()),
            _quantization(table.Quantization(), name) if "INT" in kind else None,
            self._buffer(table.Buffer()),
            sparsity and circle.SparsityParameters.SparsityParametersT.InitFromObj(sparsity),
            table.IsVariable(),
        )

    def _buffer(self, index: int) -> np.ndarray | None:
        if index == 0 and not self._model.BuffersLength():
            return None
        buffer = self._model.Buffers(_checked(index, self._model.BuffersLength(), "buffer"))
        if buffer.Offset() > 1:  # Models of over 2 GB keep their weights after the flatbuffer.
            return np.frombuffer(self._data, np.uint8, buffer.Size(), buffer.Offset())
        return buffer.DataAsNumpy() if buffer.DataLength() else None

    def _operator(self, table: Any, tensors: Sequence[FileTensor]) -> FileOperator:
        codes = self._model.OperatorCodesLength()
        code = self._model.OperatorCodes(_checked(table.OpcodeIndex(), codes, "operator code"))
        # Older files have only the narrow field, and in newer ones it stops at 127.
        kind = enum_name("BuiltinOperator", code.BuiltinCode() or code.DeprecatedBuiltinCode())
        options: dict[str, Any] = {}
        if kind == "CUSTOM":
            kind, raw = _text(code.CustomCode()), _array(table.CustomOptionsAsNumpy()).tobytes()
            options["custom"] = raw
        elif builtin := (
            circle.BuiltinOptions.BuiltinOptionsCreator(table.BuiltinOptionsType(), table.BuiltinOptions())
            or circle.BuiltinOptions2.BuiltinOptions2Creator(
                table.BuiltinOptions2Type(), table.BuiltinOptions2()
            )
        ):
            options = vars(builtin)
        inputs = self._pick(tensors, table.InputsAsNumpy(), optional=True)
        return FileOperator(kind, inputs, self._pick(tensors, table.OutputsAsNumpy()), options)


def _quantization(table: Any, name: str) -> Quantization | None:
    if table is None:
        return None
    if table.DetailsType():
        raise ModelError(f"tensor {name!r} has blockwise or custom quantisation, which is not supported")
    scale, zero_point = _array(table.ScaleAsNumpy()).copy(), _array(table.ZeroPointAsNumpy()).copy()
    if not scale.any():
        return None
    if not (np.isfinite(scale) & (scale >= 0)).all() or len(zero_point) not in (0, 1, len(scale)):
        raise ValueError(f"tensor {name!r} has impossible scales")
    zero_point = np.resize(zero_point, len(scale)).astype(np.int64)
    if len(scale) == 1:
        return Quantization(scale.reshape(()), zero_point.reshape(()))
    return Quantization(scale, zero_point, table.QuantizedDimension())


def read_flexbuffer(raw: bytes) -> dict[str, Any]:
    """The numbers and texts among a custom operator's options."""
    with _reading("a custom operator's options"):
        entries = flexbuffers.GetRoot(raw).AsMap
        keys = entries.Keys
        values = {keys[index].AsKey: entries.Values[index] for index in range(min(len(keys), len(raw)))}
        return {key: x.Value for key, x in values.items() if x.IsNumeric or x.IsBool or x.IsString}
