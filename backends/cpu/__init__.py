"""The tuned CPU backend: Numba kernels with explicit vectors, packed weights and fused epilogues."""

from dataflow_rt.backends.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
