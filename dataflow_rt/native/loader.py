"""Finds a kernel's machine code: in this process, in the cache, or by compiling it.

The cache holds plain object code. So a warm start never imports Numba, which saves most of its time and
memory, and a kernel can be specialised by a closure, which Numba's own cache cannot keep.
"""

from __future__ import annotations

import ctypes
import hashlib
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from threading import RLock
from typing import Any, NamedTuple

import llvmlite
import llvmlite.binding as llvm

from dataflow_rt.cache import cache_root, source_digest
from dataflow_rt.native.compiler_process import compile_apart
from dataflow_rt.native.processor import CPU_NAME, FEATURES
from dataflow_rt.native.stored_code import stored_code
from dataflow_rt.progress import announce
from dataflow_rt.scheduler.forking import ForkAware

PACKAGE = "dataflow_rt."


class ObjectCode(NamedTuple):
    """`parameters` maps each name to "int", "float" or "pointer". `needs` are routines that it calls."""

    parameters: dict[str, str]
    needs: list[str]
    code: bytes


@dataclass(frozen=True)
class Kernel:
    address: int
    parameters: dict[str, str]

    def as_function(self, keeps_lock: bool = False) -> Callable[..., None]:
        """For a routine of integers and addresses. It lets go of the interpreter lock unless told not to."""
        prototype = ctypes.PYFUNCTYPE if keeps_lock else ctypes.CFUNCTYPE
        return prototype(None, *[ctypes.c_int64] * len(self.parameters))(self.address)


@cache
def target_machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(cpu=CPU_NAME, features=FEATURES, opt=3, jit=True)


class _Loader(ForkAware):
    def __init__(self) -> None:
        self._kernels: dict[str, Kernel] = {}
        self._engine: Any = None
        super().__init__()
        # A fork waits for any load, or the child would find Numba's and LLVM's own locks taken for good.
        os.register_at_fork(before=lambda: self._lock.acquire(), after_in_parent=lambda: self._lock.release())

    def renew(self) -> None:
        self._lock = RLock()

    def load(self, name: str) -> Kernel:
        """`name` is a function's full one, and then any integers to call it with, each after a hyphen."""
        if name not in self._kernels:
            with self._lock:
                if name not in self._kernels:
                    self._kernels[name] = self._link(name, _object_code(name))
        return self._kernels[name]

    def _link(self, name: str, compiled: ObjectCode) -> Kernel:
        for needed in compiled.needs:
            self.load(needed)
        if self._engine is None:
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(compiled.code))
        self._engine.finalize_object()
        address = self._engine.get_function_address(name)
        llvm.add_symbol(name, address)
        return Kernel(address, compiled.parameters)


load = _Loader().load


def _object_code(name: str) -> ObjectCode:
    def build() -> bytes:
        announce(f"compiling kernels for this processor, once, into {cache_root()}")
        *header, code = compile_apart(name)
        return json.dumps(header).encode() + b"\n" + code

    owner, _, own_name = name.removeprefix(PACKAGE).partition(".kernels.")
    header, _, code = stored_code(f"{_folder(owner.replace('.', '/'))}/{own_name}", build).partition(b"\n")
    return ObjectCode(*json.loads(header), code)  # type: ignore[call-arg]


def _folder(owner: str) -> str:
    """Named by all that the code depends on. Each Numba release has its own release of llvmlite."""
    key = f"{source_digest(owner)} {source_digest('native')} {llvmlite.__version__} {CPU_NAME} {FEATURES}"
    return hashlib.sha256(key.encode()).hexdigest()[:16]
