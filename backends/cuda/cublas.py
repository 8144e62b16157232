"""Matrix products from cuBLASLt, which can be captured and writes where it is told."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from threading import Lock
from typing import Any
from weakref import finalize

import numpy as np
from nvmath.bindings import cublasLt as lt

from dataflow_rt.backends.cuda.launching import Lane
from dataflow_rt.backends.cuda.memory import LEAST_ALIGNMENT
from dataflow_rt.backends.cuda.problems import MOST_WORKSPACE_BYTES, Candidate, Matrices

# From cudaDataType, cublasComputeType_t and cublasStatus_t.
_DATA_TYPES = {"float32": 0, "float16": 2, "bfloat16": 14}
_COMPUTE_FLOAT32, _COMPUTE_TF32 = 68, 77
_NOT_SUPPORTED = 15
_MOST_CANDIDATES = 6
_ZERO_AND_ONE = np.array([0, 1], np.float32)


@cache
def _handle() -> int:
    return int(lt.create())


def _set(setter: Callable[..., None], target: int, attribute: Any, value: int, dtype: str) -> None:
    word = np.array(value, dtype)
    setter(target, attribute, word.ctypes.data, word.nbytes)


class Gemm:
    """y = x @ w + bias + residual, with an optional ReLU. It takes the addresses of a product.

    cuBLAS counts by columns, so to it this is the transposed product, of w and x.
    """

    def __init__(
        self,
        dtype: np.dtype,
        allows_tf32: bool,
        x: Matrices,
        w: Matrices,
        has_bias: bool = False,
        has_residual: bool = False,
        has_relu: bool = False,
        sum_dtype: np.dtype | None = None,
    ) -> None:
        self._has_bias, self._has_residual = has_bias, has_residual
        self._lock = Lock()  # The bias's address is part of the description.
        compute = _COMPUTE_TF32 if allows_tf32 and dtype == np.float32 else _COMPUTE_FLOAT32
        self._description = lt.matmul_desc_create(compute, _DATA_TYPES["float32"])
        finalize(self, lt.matmul_desc_destroy, self._description)
        self._describe("TRANSA", w.column_stride != 1, "i4")
        self._describe("TRANSB", x.column_stride != 1, "i4")
        epilogue = "_".join(["RELU"] * has_relu + ["BIAS"] * has_bias) or "DEFAULT"
        self._describe("EPILOGUE", lt.Epilogue[epilogue], "u4")
        y = Matrices(x.rows, w.columns, w.columns, 1, x.stack, x.rows * w.columns)
        self._w, self._x = self._layout(dtype, w), self._layout(dtype, x)
        self._y = self._layout(dtype if sum_dtype is None else sum_dtype, y)

    def candidates(self) -> list[Candidate]:
        preference = lt.matmul_preference_create()
        prefer = partial(_set, lt.matmul_preference_set_attribute, preference)
        wishes = lt.MatmulPreferenceAttribute
        prefer(wishes.MAX_WORKSPACE_BYTES, MOST_WORKSPACE_BYTES, "u8")
        # Otherwise partial sums may be added in 16 bits.
        prefer(wishes.REDUCTION_SCHEME_MASK, lt.ReductionScheme.COMPUTE_TYPE, "u4")
        for operand in "ABCD":
            prefer(wishes[f"MIN_ALIGNMENT_{operand}_BYTES"], LEAST_ALIGNMENT, "u4")
        if self._has_bias:  # The heuristic looks only at its alignment.
            self._describe("BIAS_POINTER", LEAST_ALIGNMENT, "u8")
        found, count = np.zeros(_MOST_CANDIDATES, lt.matmul_heuristic_result_dtype), np.zeros(1, np.int32)
        layouts = (self._w, self._x, self._y, self._y)
        try:
            lt.matmul_algo_get_heuristic(
                _handle(),
                self._description,
                *layouts,
                preference,
                len(found),
                found.ctypes.data,
                count.ctypes.data,
            )
        except lt.cuBLASLtError as error:
            if error.status != _NOT_SUPPORTED:
                raise
        finally:
            lt.matmul_preference_destroy(preference)
        return [
            Candidate(
                f"cuBLASLt {at}", partial(self._launch, found[at : at + 1]), int(found["workspace_size"][at])
            )
            for at in range(count[0])
        ]

    def _launch(self, algorithm: np.ndarray, addresses: Sequence[int], lane: Lane) -> None:
        x, w, bias, residual, y, workspace = addresses
        zero = _ZERO_AND_ONE.ctypes.data
        one = zero + _ZERO_AND_ONE.itemsize
        beta, addend = (one, residual) if self._has_residual else (zero, y)
        nbytes = int(algorithm["workspace_size"][0])
        with self._lock:
            if self._has_bias:
                self._describe("BIAS_POINTER", bias, "u8")
            lt.matmul(
                _handle(), self._description, one, w, self._w, x, self._x, beta, addend, self._y, y, self._y,
                algorithm.ctypes.data, workspace if nbytes else 0, nbytes, lane.stream,
            )  # fmt: skip

    def _describe(self, attribute: str, value: int, dtype: str) -> None:
        _set(lt.matmul_desc_set_attribute, self._description, lt.MatmulDescAttribute[attribute], value, dtype)

    def _layout(self, dtype: np.dtype, matrices: Matrices) -> int:
        rows, columns, row_stride, column_stride, count, matrix_stride = matrices
        sizes = (columns, rows, row_stride) if column_stride == 1 else (rows, columns, column_stride)
        layout = lt.matrix_layout_create(_DATA_TYPES[dtype.name], *sizes)
        finalize(self, lt.matrix_layout_destroy, layout)
        if count > 1:
            describe = partial(_set, lt.matrix_layout_set_attribute, layout)
            describe(lt.MatrixLayoutAttribute.BATCH_COUNT, count, "i4")
            describe(lt.MatrixLayoutAttribute.STRIDED_BATCH_OFFSET, matrix_stride, "i8")
        return int(layout)
