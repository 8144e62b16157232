"""The plain, portable backend, against which the others are checked."""

from dataflow_rt.lowering.backend import Backend


class NumpyBackend(Backend):
    """Every operator's shared implementation on NumPy, with no kernels of its own."""
