"""Compiles annotated Python functions to object code, with Numba."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from importlib import import_module
from typing import Any, TypeAlias

import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload

from dataflow_rt.native.loader import PACKAGE, ObjectCode, load, target_machine

# Pointers, as kernels annotate them. They are indexed like arrays, and `pointer + n` moves by n elements.
Floats: TypeAlias = Any
Ints: TypeAlias = Any
Int32s: TypeAlias = Any
Bytes: TypeAlias = Any
Rows: TypeAlias = Any  # A table of `Floats`.

TYPES = {
    "int": types.int64,
    "float": types.float32,
    "Floats": types.CPointer(types.float32),
    "Ints": types.CPointer(types.int64),
    "Int32s": types.CPointer(types.int32),
    "Bytes": types.CPointer(types.uint8),
    "Rows": types.CPointer(types.CPointer(types.float32)),
}
# With NumPy's error model nothing raises, so that the code needs no Python at all.
_FLAGS = {"error_model": "numpy", "_nrt": False, "no_cpython_wrapper": True}


# For recent AMD cores LLVM unrolls even large loops many times over, which only slows compiling.
llvm.set_option("", "-unroll-partial-threshold=150")


def inline(function: Callable[..., Any]) -> Any:
    """A helper that is compiled into its callers."""
    return numba.njit(forceinline=True, no_cfunc_wrapper=True, **_FLAGS)(function)


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Marks an entry point, whose arguments after the first three arrive in a table."""
    return function


def routine(function: Callable[..., None]) -> Callable[..., None]:
    """A large helper: compiled once, and called as a C function, by any kernel or from Python."""
    name = f"{function.__module__}.{function.__name__}"
    function.is_routine = True  # type: ignore[attr-defined]

    @overload(function, strict=False, jit_options={"forceinline": True, **_FLAGS})
    def call(*arguments: Any) -> Any:
        load(name)
        external = types.ExternalFunction(name, types.void(*_parameters(function).values()))
        return lambda *arguments: external(*arguments)

    return function


def compile_kernel(name: str) -> ObjectCode:
    target_machine()  # Numba's own code generation also needs the assembler that this sets up.
    path, *variant = name.split("-")
    module, function_name = path.rsplit(".", 1)
    function = getattr(import_module(module), function_name)
    if variant:
        function = function(*map(int, variant))
    parameters = _parameters(function)
    if hasattr(function, "is_routine"):
        entry = numba.cfunc(types.void(*parameters.values()), **_FLAGS)(function)
    else:
        entry = _entry_point(function, list(parameters.values()))
        parameters = dict(list(parameters.items())[3:])
    kinds = {key: _kind(type_) for key, type_ in parameters.items()}
    return ObjectCode(kinds, *_emit(entry, name))


def _parameters(function: Callable[..., None]) -> dict[str, Any]:
    return {name: TYPES[p.annotation] for name, p in inspect.signature(function).parameters.items()}


def _kind(type_: Any) -> str:
    return "pointer" if isinstance(type_, types.CPointer) else "float" if type_ == types.float32 else "int"


def _entry_point(function: Callable[..., None], parameters: list[Any]) -> Any:
    body = inline(function)

    @intrinsic
    def unpack(_: Any, table: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            values = []
            for index, type_ in enumerate(parameters[3:]):
                slot = cgutils.gep(builder, arguments[0], index)
                values.append(
                    builder.load(builder.bitcast(slot, ir.PointerType(context.get_value_type(type_))))
                )
            return context.make_tuple(builder, signature.return_type, values)

        return types.Tuple(parameters[3:])(table), generate

    def entry(first: int, last: int, scratch: Any, table: Ints) -> None:
        body(first, last, scratch, *unpack(table))

    return numba.cfunc(types.void(*parameters[:3], TYPES["Ints"]), **_FLAGS)(entry)


def _emit(entry: Any, symbol: str) -> tuple[list[str], bytes]:
    """The routines that it calls, and an object file that exports only the entry point."""
    module = llvm.parse_assembly(entry.inspect_llvm())
    for value in (*module.functions, *module.global_variables):
        if value.name == entry.native_name:
            value.name = symbol
        elif not value.is_declaration and not value.name.startswith("llvm."):
            value.linkage = "internal"
    tuning = llvm.create_pipeline_tuning_options(speed_level=3)
    for _ in range(2):  # The second round removes the error paths that the first proved dead.
        builder = llvm.create_pass_builder(target_machine(), tuning)
        builder.getModulePassManager().run(module, builder)
    undefined = [function.name for function in module.functions if function.is_declaration]
    if python := [name for name in undefined if name.startswith(("Py", "numba", "NRT"))]:
        raise TypeError(f"{symbol} can raise or allocate, and so needs {python[0]}")
    needs = [name for name in undefined if name.startswith(PACKAGE)]
    return needs, target_machine().emit_object(module)
