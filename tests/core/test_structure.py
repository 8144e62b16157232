"""The direction of imports, the examples in docstrings, and backends from other packages."""

import ast
import doctest
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import dataflow_rt as dfrt
from tests.core.checks import graph_of

ROOT = Path(__file__).parents[2]


def _modules():
    for folder, prefix in (
        ("dataflow_rt", ()),
        ("backends", ("dataflow_rt",)),
        ("scheduler", ("dataflow_rt",)),
    ):
        for path in sorted((ROOT / folder).rglob("*.py")):
            yield ".".join((*prefix, *path.relative_to(ROOT).with_suffix("").parts)), path.read_text()


SOURCES = {name.removesuffix(".__init__"): source for name, source in _modules()}


def within(name, *packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


def imports():
    for module, source in SOURCES.items():
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((module, prefix + alias.name) for alias in node.names)


def is_allowed(module, imported):
    if within(imported, "onnxruntime", "onnx.reference", "openvino", "torch", "tests", "benchmarks"):
        return False
    if within(imported, "onnx"):
        return within(module, "dataflow_rt.frontends.onnx")
    if within(imported, "dataflow_rt.backends"):
        return within(module, "dataflow_rt.backends")
    if within(module, "dataflow_rt.scheduler") and within(imported, "dataflow_rt"):
        return within(imported, "dataflow_rt.scheduler")
    return True


def test_imports_run_one_way():
    found = list(imports())
    assert len(found) > 1000
    assert [pair for pair in found if not is_allowed(*pair)] == []


def test_a_graph_runs_without_importing_onnx_or_dask_schedulers():
    program = (
        "import sys, dataflow_rt as dfrt\n"
        "assert 'numpy' not in sys.modules\n"
        "b = dfrt.GraphBuilder()\n"
        "b.output('y', b.op('Neg', b.input('x', 'float32', (1,))))\n"
        "print(dfrt.compile(b.build()).run({'x': [2]})['y'], {'onnx', 'distributed'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True) == "[-2.] set()\n"


@pytest.mark.parametrize("name", [name for name, source in SOURCES.items() if ">>> " in source])
def test_the_examples_in_a_module(name):
    failed, attempted = doctest.testmod(import_module(name))
    assert attempted and not failed


THIRD_PARTY = """
import numpy as np
from dataflow_rt.lowering.backend import Backend

calls = []

class Negate:
    def prepare(self):
        calls.append("prepare")

    def run(self, inputs, outputs, scratch):
        calls.append("run")
        scratch[0][...] = inputs[0]
        np.negative(scratch[0], out=outputs[0])

def negate(site):
    x = site.input(0)
    site.emit(Negate(), [x], [site.output()], [site.extra(x.shape)])

class Mine(Backend):
    def kernel_generator(self, operation):
        return negate if operation.type == "Neg" else None
"""


def test_another_package_adds_a_backend_through_an_entry_point(tmp_path, monkeypatch, executor):
    (tmp_path / "third_party.py").write_text(THIRD_PARTY)
    (metadata := tmp_path / "third_party-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: third-party\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[dataflow_rt.backends]\nmine = third_party:Mine\n")
    monkeypatch.syspath_prepend(tmp_path)
    graph = graph_of(lambda b, x: b.op("Neg", b.op("Abs", x)), x=(2,))
    with dfrt.compile(graph, "mine", executor, "op") as model:
        for _ in range(2):
            np.testing.assert_array_equal(model.run({"x": [-1, 2]})["y"], [-1, -2])
    with pytest.raises(dfrt.Error, match=r"no backend 'mien'; there are numpy, cpu, .*mine"):
        dfrt.compile(graph, "mien")
    assert sys.modules.pop("third_party").calls == ["prepare", "run", "run"]
