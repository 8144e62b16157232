"""The kernel tests again, compiled for narrower vectors than this host may have."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from dataflow_rt.backends.cpu import host
from dataflow_rt.native.processor import has_feature

AVX2 = ["avx2", "fma", "avx", "sse4.2", "sse4.1", "ssse3", "sse3", "sse2", "sse", "64bit"]


@pytest.mark.skipif(not all(map(has_feature, AVX2)), reason="this processor has no AVX2")
@pytest.mark.skipif(host.LANES == 8, reason="the other tests already run on AVX2")
def test_the_kernels_on_avx2():
    features = ",".join(f"+{name}" for name in AVX2)
    environment = os.environ | {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": features, "SEEDS": "15"}

    def python(*arguments):
        command = [sys.executable, *arguments]
        ended = subprocess.run(
            command, cwd=Path(__file__).parent, env=environment, capture_output=True, text=True
        )
        assert ended.returncode == 0, ended.stdout + ended.stderr
        return ended.stdout

    assert python("-c", f"from {host.__name__} import LANES; print(LANES)") == "8\n"
    python("-m", "pytest", "-x", "-p", "no:cacheprovider", "test_random_kernels.py", "test_edge_values.py")
