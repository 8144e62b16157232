"""Function bodies and some exporters write Softmax step by step."""

import pytest

import dataflow_rt as dfrt
from tests.onnx.models import assert_agrees, floats, parse


@pytest.mark.parametrize(("last", "fused"), [("Div(e, total)", "Softmax"), ("Sub(d, log)", "LogSoftmax")])
@pytest.mark.parametrize("sum_axis", [-2, 1])
def test_it_is_fused_only_when_both_reductions_share_an_axis(last, fused, sum_axis):
    model = parse(f"""
    g (float[n, 4] x) => (float[n, 4] y) <int64[1] a = {{0}}, int64[1] b = {{{sum_axis}}}> {{
        top = ReduceMax(x, a)  d = Sub(x, top)  e = Exp(d)  total = ReduceSum(e, b)  log = Log(total)
        y = {last}
    }}""")
    assert_agrees(model, {"x": floats(3, 4)})
    with dfrt.compile(model) as compiled:
        assert (fused in [operation.type for operation in compiled.engine.graph.operations]) == (
            sum_axis == -2
        )
