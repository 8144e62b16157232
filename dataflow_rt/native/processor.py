"""The processor that kernels are compiled for. NUMBA_CPU_NAME and NUMBA_CPU_FEATURES choose another."""

from __future__ import annotations

import os

import llvmlite.binding as llvm

CPU_NAME = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
FEATURES = os.environ.get("NUMBA_CPU_FEATURES", llvm.get_host_cpu_features().flatten())


def has_feature(name: str) -> bool:
    return f"+{name}" in FEATURES.split(",")


IS_X86 = llvm.get_process_triple().startswith("x86")
