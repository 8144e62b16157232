"""The tuned CPU backend: Numba kernels with explicit vectors, packed weights and fused epilogues."""

from dataflow_rt.lowering.backend import Backend


class CpuBackend(Backend):
    pass
