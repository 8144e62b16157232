"""Published models, on crops of a photograph. They are read from ../shared/models, or from TFLITE_MODELS."""

import os
from pathlib import Path

import numpy as np
import pytest

import dataflow_rt as dfrt
from benchmarks.tflite import onert, pictures
from tests.tflite.files import assert_agrees, litert, run

FOLDER = Path(os.environ.get("TFLITE_MODELS", Path(__file__).parents[3] / "shared/models"))
FILES = sorted([*FOLDER.glob("*.tflite"), *FOLDER.glob("*.circle")])
pytestmark = pytest.mark.skipif(not FILES, reason=f"there are no models in {FOLDER}")


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_every_executor_agrees_with_the_reference(path):
    pytest.importorskip("matplotlib")
    models = [dfrt.compile(path, executor=name) for name in ("linear", "dataflow", "parallel")]
    (info,) = models[0].inputs
    x = pictures(info, 2 if np.prod(info.shape[1:]) > 1e5 else 8)
    if path.suffix == ".circle":
        pytest.importorskip("onert")
        rows = [onert(path, 1)(row) for row in x[:, None]]
    else:
        rows = [litert(path.read_bytes())([row]) for row in x[:, None]]
    expected = list(map(np.concatenate, zip(*rows, strict=True)))
    assert not (expected[0] == expected[0][0]).all()
    for model in models:
        # A class index can only be right or wrong, and a softmax may be off by one step.
        assert_agrees(run(model, [x]), expected, steps=int(expected[0].dtype.itemsize == 1))
