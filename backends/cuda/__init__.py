"""The CUDA backend: generated kernels, cuBLASLt and cuDNN on CuPy's memory, replayed as CUDA graphs."""

from __future__ import annotations

from dataflow_rt.errors import Error
from dataflow_rt.extras import require
from dataflow_rt.lowering.backend import Backend
from dataflow_rt.options import Options


def open_backend(options: Options) -> Backend:
    """The backend, or an error that says what this machine lacks."""
    require("backend 'cuda'", "cupy", "cudnn", "nvmath")
    import cupy

    try:
        cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as cause:
        raise Error(
            f"backend 'cuda' finds no GPU that it can use ({cause}); it needs an NVIDIA card with a driver "
            "for CUDA 13: check nvidia-smi and CUDA_VISIBLE_DEVICES, or use backend='cpu'"
        ) from cause
    from dataflow_rt.backends.cuda.backend import CudaBackend

    return CudaBackend(options)
