"""The CUDA backend: generated kernels, cuBLASLt and cuDNN on CuPy's memory, replayed as CUDA graphs."""

from __future__ import annotations

from importlib.util import find_spec

from dataflow_rt.errors import Error
from dataflow_rt.lowering.backend import Backend
from dataflow_rt.options import Options


def open_backend(options: Options) -> Backend:
    """The backend, or an error that says what this machine lacks."""
    if missing := [name for name in ("cupy", "cudnn", "nvmath") if find_spec(name) is None]:
        raise Error(
            f"backend 'cuda' needs the module {missing[0]}, which is not installed; "
            "run pip install 'dataflow-rt[cuda]', or use backend='cpu'"
        )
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
