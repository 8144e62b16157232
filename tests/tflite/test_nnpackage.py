"""nnpackages, as folders and as archives."""

import io
import json
import zipfile

import numpy as np
import pytest

import dataflow_rt as dfrt
from tests.tflite.files import Subgraph, Tensor, given, op, run, write


def model(kind, *names, identifier=b"TFL3", size=3):
    inputs = [given(np.zeros((1, size), np.float32), name=name) for name in names]
    return write(Subgraph([op(kind, inputs, Tensor(shape=(1, size), name=kind))]), identifier=identifier)


# -(x * x) and x * x - y, with the models listed out of their running order.
MODELS = {
    "sub.tflite": model("SUB", "a", "y"),
    "in/square.circle": model("SQUARE", "x", identifier=b"CIR0"),
    "neg.tflite": model("NEG", "a"),
}
MANIFEST = {
    "major-version": "1",
    "models": list(MODELS),
    "model-types": ["tflite", "circle", "tflite"],
    "pkg-inputs": ["1:0:0", "0:0:1"],
    "pkg-outputs": ["2:0:0", "0:0:0"],
    "model-connect": [{"from": "1:0:0", "to": ["0:0:0", "2:0:0"]}],
}


def files(models=MODELS, manifest=MANIFEST, **changes):
    return {"metadata/MANIFEST": json.dumps(manifest | changes).encode(), **models}


def zipped(contents, prefix="", compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", compression) as archive:
        for name, data in contents.items():
            archive.writestr(prefix + name, data)
    return buffer.getvalue()


def unpacked(contents, folder):
    for name, data in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


@pytest.mark.parametrize("form", ["folder", "zip", "zipped folder"])
def test_connected_models_are_one_graph(form, tmp_path, executor):
    source = (
        unpacked(files(), tmp_path)
        if form == "folder"
        else zipped(files(), "" if form == "zip" else "package/")
    )
    outputs = dfrt.compile(source, executor=executor).run({"x": [[1, 2, 3], [4, 5, 6]], "y": np.ones((2, 3))})
    assert [(name, y.tolist()) for name, y in outputs.items()] == [
        ("NEG", [[-1, -4, -9], [-16, -25, -36]]),
        ("SUB", [[0, 3, 8], [15, 24, 35]]),
    ]


def test_without_connections_the_first_model_runs_and_a_changed_one_is_noticed(tmp_path):
    for kind, expected in ("NEG", [[-1, -2, -3]]), ("ABS", [[1, 2, 3]]):
        unpacked(files({"m": model(kind, "x")}, {"models": ["m", "absent"]}), tmp_path)
        assert run(dfrt.compile(tmp_path), [[[1, 2, 3]]])[0].tolist() == expected


def test_a_folder_is_known_by_its_files_so_that_a_batch_job_never_resumes_with_others(tmp_path):
    def fingerprint(contents):
        return dfrt.compile(unpacked(contents, tmp_path)).fingerprint

    changed = files(MODELS | {"neg.tflite": model("ABS", "a")}), files(**{"pkg-outputs": ["2:0:0"]})
    first, *others, again = map(fingerprint, (files(), *changed, files()))
    assert first == again and first not in others


def test_values_are_converted_between_a_float_model_and_a_quantised_one():
    bytes_in = write(Subgraph([op("DEQUANTIZE", [given(np.zeros((1, 3), np.uint8), 0.5, 10)])]))
    package = zipped(files(MODELS | {"neg.tflite": bytes_in}))
    assert run(dfrt.compile(package), [[[1.1, 2, 30]], np.ones((1, 3))])[0].tolist() == [[1, 4, 122.5]]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (files() | {"../evil": b""}, "outside its folder"),
        (files() | {"/etc/evil": b""}, "outside its folder"),
        (files(manifest={"models": ["..\\x"]}), "outside its folder"),
        (files(manifest={"models": ["absent"]}), "no file 'absent'"),
        (files(manifest={"models": "m"}), "must be a list"),
        (files(manifest={}), "lists no models"),
        (files() | {"metadata/MANIFEST": b"{"}, "not JSON"),
        (files() | {"metadata/MANIFEST": b"[]"}, "must be a list"),
        (files() | {"neg.tflite": b"a binary for an NPU"}, "neither a TFLite nor a circle"),
        (files() | {"neg.tflite": model("NEG", "a", size=4)}, r"needs float32\[1, 4\]"),
        (files() | {"neg.tflite": bytes(65 << 20)}, "would swell"),
        (files(**{"major-version": "2"}), "major-version"),
        (files(**{"pkg-inputs": ["1:0:0"]}), "nothing .* feeds input 0:0:1"),
        (files(**{"pkg-inputs": ["1:0:0", "0:0:1", "2:0:0"]}), "twice"),
        (files(**{"pkg-outputs": ["7:0:0"]}), "lists 3 models"),
        (files(**{"pkg-outputs": ["0:0:5"]}), "has 1 outputs"),
        (files(**{"pkg-outputs": ["0:0"]}), "model:subgraph:index"),
        (files(**{"model-connect": [{"from": "2:0:0", "to": ["2:0:0", "0:0:0"]}]}), "in a circle"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_package_is_refused(contents, message):
    with pytest.raises(dfrt.Error, match=message):
        dfrt.load(zipped(contents))


def test_a_folder_reads_nothing_outside_itself(tmp_path):
    (tmp_path / "m").write_bytes(model("NEG", "x"))
    with pytest.raises(dfrt.Error, match="outside its folder"):
        dfrt.load(unpacked(files({}, {"models": ["../m"]}), tmp_path / "package"))
