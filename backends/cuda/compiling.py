"""Compiles kernels with NVRTC, several at once, and keeps the results on disk. This needs no GPU.

Sizes are arguments and never part of a source, so a new shape seldom compiles anything.
"""

from __future__ import annotations

import hashlib
import math
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from dataflow_rt.errors import Error
from dataflow_rt.native.stored_code import stored_code
from dataflow_rt.ops.functions import ERF_FIT
from dataflow_rt.options import usable_cores

# erf(z) = tanh(z * P(z * z)), rewritten for z = x / sqrt(2) and as a power of two.
_GELU_FIT = [
    -math.sqrt(2) * math.log2(math.e) * coefficient / 2**power
    for power, coefficient in reversed(list(enumerate(reversed(ERF_FIT))))
]


def kernel_source(*files: str, **macros: object) -> str:
    """Files of the folder `kernels`, after the prelude, with macros defined."""
    fit = ", ".join(f"{coefficient!r}f" for coefficient in _GELU_FIT)
    definitions = [f"#define {name} {value}" for name, value in macros.items()]
    return "\n".join([f"#define GELU_FIT {fit}", _read("prelude"), *definitions, *map(_read, files)])


@cache
def _read(name: str) -> str:
    return (Path(__file__).parent / "kernels" / f"{name}.cu").read_text()


@cache
def start_compiling(source: str, architecture: str) -> Future[bytes]:
    return _compilers().submit(_cached_binary, source, architecture)


@cache
def _compilers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(usable_cores(), "dataflow-rt-nvrtc")


def _cached_binary(source: str, architecture: str) -> bytes:
    name = hashlib.sha256(f"{nvrtc.nvrtcVersion()[1:]} {architecture} {source}".encode()).hexdigest()[:32]
    return stored_code(name, lambda: _compile(source, architecture))


def _compile(source: str, architecture: str) -> bytes:
    options = [f"--gpu-architecture={architecture}".encode(), b"--std=c++17", b"--minimal"]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status:
            log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            raise Error(f"NVRTC cannot compile a kernel for {architecture}: {log.decode(errors='replace')}")
        return _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _fetch(program: Any, size_of: Any, copy: Any) -> bytes:
    contents = b" " * size_of(program)[1]
    copy(program, contents)
    return contents
