"""Each operator beside LiteRT's reference kernels."""

import os
import subprocess
import sys

import pytest

import dataflow_rt as dfrt
from dataflow_rt.backends.cpu import host
from tests.tflite.cases import CASES
from tests.tflite.files import assert_agrees, litert, run, write


@pytest.mark.parametrize("name", CASES)
def test_operator_agrees_with_litert(name, backend):
    graph, steps = CASES[name]
    data = write(graph)
    # The reference kernel of this one leaves out the last channel of its window.
    kernels = "BUILTIN" if name == "LOCAL_RESPONSE_NORMALIZATION" else "BUILTIN_REF"
    with dfrt.compile(data, backend=backend) as model:
        assert_agrees(run(model, graph.feeds), litert(data, kernels)(graph.feeds), steps)


@pytest.mark.skipif(host.LANES < 16, reason="the other tests already run without AVX-512")
def test_integer_kernels_without_vnni():
    features = "+avx2,+fma,+avx,+sse4.2,+sse4.1,+ssse3,+sse3,+sse2,+sse,+64bit"
    environment = os.environ | {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": features}
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-xq",
        "-p",
        "no:cacheprovider",
        __file__,
        "-k",
        "cpu and int8",
    ]
    ended = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
