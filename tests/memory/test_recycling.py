import numpy as np

import dataflow_rt as dfrt
from dataflow_rt.scheduler import recycling
from tests.core.checks import graph_of, normal


def test_an_output_is_reused_only_once_every_view_of_it_is_gone():
    x = normal(300, 300)
    recycling.release()
    with dfrt.compile(graph_of(lambda b, x: b.op("Neg", x), x=x.shape)) as model:
        y = model.run({"x": x})["y"]
        address, views = y.ctypes.data, [y[5:].T, memoryview(y), np.from_dlpack(y)]
        del y
        later = []
        while views:
            later.append(model.run({"x": -x})["y"])
            assert later[-1].ctypes.data != address
            views.pop()
        assert model.run({"x": x})["y"].ctypes.data == address


def test_spare_memory_is_bounded():
    blocks = [recycling.allocate(size) for size in recycling.SIZES[::100_000]]
    assert list(map(len, blocks)) == list(recycling.SIZES[::100_000])
    del blocks
    assert 8 << 20 < sum(map(len, recycling._spare)) <= 16 << 20
