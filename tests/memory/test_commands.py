"""`inspect`, `profile` and `bench`, as a user runs them."""

import itertools
import json
import re
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

import dataflow_rt as dfrt
from dataflow_rt.cli import main
from dataflow_rt.diagnostics.graph_picture import draw_graph
from dataflow_rt.diagnostics.recording import record
from dataflow_rt.sizes import format_size
from tests.memory.graphs import WIDTH, layers, onnx_layers, rows

SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(onnx_layers(), "model.onnx")

    def run(line, status=0):
        try:
            result = main(line.split())
        except SystemExit as usage_error:
            result = usage_error.code
        output, errors = capsys.readouterr()
        assert result == status, errors
        return re.sub(" +", " ", errors if status else output)

    return run


def boxes(root):
    """Each placed rectangle's tooltip, if it has one, and its edges."""
    for rect in root.iter(f"{SVG}rect"):
        if "x" in rect.attrib and float(rect.get("width")) != 12:
            x, y, width, height = (float(rect.get(name)) for name in ("x", "y", "width", "height"))
            yield rect.findtext(f"{SVG}title"), (x, y, x + width, y + height)


def assert_apart_and_on_the_page(root):
    edges = [edges for _, edges in boxes(root)]
    for a, b in itertools.combinations(edges, 2):
        assert min(a[2], b[2]) - max(a[0], b[0]) < 0.1 or min(a[3], b[3]) - max(a[1], b[1]) < 0.6
    assert min(map(min, edges)) >= 0
    assert all(a[2] <= int(root.get("width")) and a[3] <= int(root.get("height")) for a in edges)


def test_inspect_shows_the_model_and_its_plan(command):
    output = command("inspect model.onnx --backend numpy --batch 8")
    plan = dfrt.compile("model.onnx", "numpy").plan({"x": (8, WIDTH)})
    for line in (
        "x float32[batch, 64]",
        "y float32[batch, 64]",
        "all 6 3",
        "3 FullyConnected MatMul + Tanh",
        "numpy FullyConnected shared implementation 3",
        "Plan for x [8, 64]",
        f"peak {format_size(plan.peak_bytes)}",
        "constants 48.0 KiB",
    ):
        assert line in output


def test_inspect_takes_the_options_of_compile(command):
    assert "cpu FullyConnected kernel 3" in command("inspect model.onnx")
    options = "--backend numpy --threads 2 --memory-limit 2KiB --planner bump --shape x=8x64"
    assert "4 slices of 1 task, 2 at once, 1.0 KiB each; planned by bump" in command(
        f"inspect model.onnx {options}"
    )


@pytest.mark.parametrize("granularity", ["auto", "op"])
def test_the_plot_has_a_box_for_each_buffer(command, granularity):
    command(f"inspect model.onnx --backend numpy --shape batch=4 --granularity {granularity} --plot plan.svg")
    root = ElementTree.parse("plan.svg").getroot()
    assert [tooltip.partition("): ")[2] for tooltip, _ in boxes(root)] == [
        "1.0 KiB at 0, steps 0 to 1",
        "1.0 KiB at 1,024, steps 1 to 2",
    ]
    assert_apart_and_on_the_page(root)


def test_boxes_of_a_tangled_graph_stay_apart():
    random = np.random.default_rng(0)
    builder = dfrt.GraphBuilder()
    values = [builder.input(name, np.float32, (4,)) for name in "ab"]
    for _ in range(60):
        values.append(builder.op("Add", *random.choice(values[-12:], 2)))
    builder.output("y", values[-1])
    root = ElementTree.fromstring(draw_graph(builder.build(), "tangle"))
    assert len([*boxes(root)]) == 63
    assert_apart_and_on_the_page(root)


def test_names_in_a_model_stay_text(command, tmp_path):
    name = '<b>"&\x1b[0m\\'
    onnx.save(onnx_layers(names=(name, name + "1", name + "2", name + "3")), "odd.onnx")
    output = command("inspect odd.onnx --backend numpy --graph graph.svg --plot plan.svg")
    output += command("inspect odd.onnx --backend numpy --graph graph.dot")
    output += command("profile odd.onnx --backend numpy") + command("bench odd.onnx --seconds 0")
    assert "\x1b" not in output
    for picture in "graph.svg", "plan.svg":
        assert '<b>"&\\x1b[0m\\' in "".join(ElementTree.parse(picture).getroot().itertext())
    assert r'label="<b>\"&amp;\\x1b[0m\\\nfloat32[1, 64]"' in (tmp_path / "graph.dot").read_text()


def test_the_trace_has_threads_tasks_functions_and_live_bytes(command, tmp_path):
    options = "--backend numpy --threads 2 --batch 8 --memory-limit 2KiB --runs 2 -o trace.json"
    assert re.search(r"FullyConnected 12 [\d.]+ 100.0%", command(f"profile model.onnx {options}"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    calls, tasks, functions = (
        [x for x in events if x.get("cat") == kind] for kind in ("call", "task", "function")
    )
    assert (len(calls), len(tasks), len(functions)) == (2, 8, 24)

    def within(inner, outer):
        return outer["ts"] <= inner["ts"] and inner["ts"] + inner["dur"] <= outer["ts"] + outer["dur"]

    assert all(any(within(x, task) and x["tid"] == task["tid"] for task in tasks) for x in functions)
    assert all(any(within(task, call) for call in calls) for task in tasks)
    names = {x["tid"]: x["args"]["name"] for x in events if x["name"] == "thread_name"}
    assert all(names[task["tid"]].startswith("dataflow-rt-task") for task in tasks)
    live = [x["args"]["in arenas"] for x in events if x["ph"] == "C"]
    assert 1024 <= max(live) <= 2048 and min(live) == live[-1] == 0


def test_merged_functions_are_profiled_one_by_one():
    with dfrt.compile(layers()) as model:
        spans = record(model, rows(4), runs=1).spans
    assert [span.name for span in spans if span.kind == "function"] == ["FullyConnected"] * 3


def test_bench_measures_the_users_inputs(command):
    np.savez("inputs.npz", **rows(7))
    figures = json.loads(command("bench model.onnx --inputs inputs.npz --seconds 0 --callers 2 --json"))
    assert figures["shapes"] == {"x": [7, WIDTH]} and figures["calls"] == 6
    assert figures["rows_per_second"] == pytest.approx(7 * figures["calls_per_second"])
    assert 0 < figures["latency_seconds"]["least"] <= figures["latency_seconds"]["p99"]
    assert figures["peak_resident_bytes"] > 20e6
    assert re.search(r"latency.*\n throughput.*\n peak memory", command("bench model.onnx --seconds 0"))


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("inspect missing.onnx", 1, "no such file"),
        ("inspect model.onnx --shape z=3", 1, "there are x, batch"),
        ("inspect model.onnx --shape x=3x5", 1, "needs float32[batch, 64]"),
        ("inspect model.onnx --shape x=-3", 2, "expected NAME=SIZES"),
        ("inspect model.onnx --graph model.onnx", 2, "expected a .svg or .dot file"),
        ("inspect model.onnx --plot nowhere/plan.svg", 2, "no folder"),
        ("inspect model.onnx --memory-limit 1", 1, "at least"),
        ("profile model.onnx --runs 0", 2, "1 or more"),
        ("profile model.onnx --inputs model.onnx", 1, "not an .npz file"),
        ("bench model.onnx --inputs x.npz --batch 2", 1, "leave out"),
        ("bench model.onnx --batch 999999999999999", 1, "too large"),
        ("bench model.onnx --seconds nan", 2, "expected from 0"),
    ],
)
def test_bad_arguments_get_a_clear_message(command, line, status, message):
    assert message in command(line, status)
