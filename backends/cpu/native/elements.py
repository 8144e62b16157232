"""The element types and operators of kernels/elements.py. A kernel's variant holds their positions here."""

from __future__ import annotations

import numpy as np

from dataflow_rt.native.processor import IS_X86, has_feature

# Older x86 would convert float16 by calls to a library that may not be loaded.
_HALF = [np.float16] if has_feature("f16c") or not IS_X86 else []
DTYPES = tuple(map(np.dtype, (np.float32, np.int64, np.int32, np.uint8, np.bool_, *_HALF)))

ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Max", "Min")
COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
OPERATORS = ("Cast", "Where", "Not", "And", "Or", "Xor", *ARITHMETIC, *COMPARISONS)
