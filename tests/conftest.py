"""What every test shares: a cache of the tests' own, and fixtures over backends and executors."""

import os
from functools import cache
from pathlib import Path

import pytest

from dataflow_rt.options import EXECUTOR_NAMES

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Kernels are slow to compile, so the cache lasts between runs. Workers and subprocesses inherit it.
os.environ.setdefault("DATAFLOW_RT_CACHE", str(Path(__file__).parent.parent / ".pytest_cache/dataflow-rt"))


@cache
def has_gpu():
    try:
        import cupy

        return cupy.cuda.runtime.getDeviceCount() > 0
    except (ImportError, RuntimeError):
        return False


@pytest.fixture(params=["numpy", "cpu", "cuda"])
def backend(request):
    if request.param == "cuda" and not has_gpu():
        pytest.skip("the cuda backend needs CuPy and an NVIDIA GPU")
    return request.param


@pytest.fixture(params=EXECUTOR_NAMES)
def executor(request):
    return request.param
