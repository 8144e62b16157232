"""Sources, tensors and weight files."""

import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import dataflow_rt as dfrt
from dataflow_rt.frontends.loading import locate
from dataflow_rt.ir.interpreter import interpret
from tests.onnx.models import assert_gives, floats, make_model, one_node

X, WEIGHTS = floats(2, 100), floats(100, 100)


def product_model():
    return one_node("MatMul", [X, WEIGHTS])[0]


def assert_is_product(source):
    np.testing.assert_allclose(interpret(dfrt.load(source), [X])[0], X @ WEIGHTS, rtol=1e-5)


def constant_model(tensor):
    model = make_model([], {}, [tensor.name])
    model.graph.initializer.append(tensor)
    return model


def save_with_external_data(path, location="weights.bin"):
    (path.parent / location).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(product_model(), path, save_as_external_data=True, location=location)
    return path


def point_at(path, **entries):
    model = onnx.load(path, load_external_data=False)
    for entry in model.graph.initializer[0].external_data:
        entry.value = entries.get(entry.key, entry.value)
    path.write_bytes(model.SerializeToString())


def test_every_kind_of_source(tmp_path):
    data = product_model().SerializeToString()
    path = tmp_path / "modèle without a suffix"
    path.write_bytes(data)
    for source in product_model(), data, bytearray(data), memoryview(data), path, str(path):
        assert_is_product(source)
    graph = dfrt.load(path)
    assert dfrt.load(graph) is graph
    assert locate(str(path)) == path
    assert locate(data) is data


def test_a_proto_is_neither_changed_nor_kept():
    model = product_model()
    graph = dfrt.load(model)
    assert model == product_model()
    model.graph.initializer[0].raw_data = bytes(WEIGHTS.nbytes)
    assert_is_product(graph)


def test_onnx_is_imported_only_for_onnx_models():
    code = "import sys, dataflow_rt as dfrt; dfrt.load; dfrt.compile; assert 'onnx' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


TYPES = [
    code for code in TensorProto.DataType.values() if code not in (TensorProto.UNDEFINED, TensorProto.STRING)
]


@pytest.mark.parametrize("code", TYPES, ids=TensorProto.DataType.Name)
@pytest.mark.parametrize("count", [0, 7, 70_001])
def test_every_element_type(code, count):
    with np.errstate(invalid="ignore"):
        values = np.resize([1, -2, 0.5, 4, 0, -1, 2], count).astype(helper.tensor_dtype_to_np_dtype(code))
    for tensor in numpy_helper.from_array(values, "w"), helper.make_tensor("w", code, [count], values):
        result = dfrt.load(constant_model(tensor).SerializeToString()).outputs[0].type.value
        assert result.dtype == values.dtype
        assert result.tobytes() == numpy_helper.to_array(tensor).tobytes()


def test_strings_are_objects():
    tensor = helper.make_tensor("w", TensorProto.STRING, [1, 2], ["naïve".encode(), b""])
    assert_gives(constant_model(tensor), {}, [np.array([["naïve", ""]], object)])


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_initializers(indices):
    model = make_model([], {}, ["w"])
    parts = numpy_helper.from_array(np.float32([7, 8]), "w"), numpy_helper.from_array(np.int64(indices))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2, 3]))
    assert_gives(model, {}, [np.float32([[0, 7, 0], [0, 0, 8]])])


def test_large_weights_in_constant_nodes_and_subgraphs():
    constant = helper.make_node("Constant", [], ["w"], value=numpy_helper.from_array(WEIGHTS))
    branch = helper.make_graph([constant], "branch", [], [helper.make_empty_tensor_value_info("w")])
    inputs = {"c": np.array(True)}
    model = make_model(
        [helper.make_node("If", ["c"], ["y"], then_branch=branch, else_branch=branch)], inputs, "y"
    )
    assert_gives(model.SerializeToString(), inputs, [WEIGHTS])


def test_nodes_in_any_order():
    nodes = [helper.make_node("Add", ["a", "b"], ["y"]), helper.make_node("Neg", ["a"], ["b"])]
    assert_gives(
        make_model([*nodes, helper.make_node("Abs", ["x"], ["a"])], {"x": X}, "y"), {"x": X}, [X * 0]
    )


def test_an_input_with_an_initializer_is_a_constant():
    model = product_model()
    model.graph.input.append(helper.make_tensor_value_info("x1", TensorProto.FLOAT, [100, 100]))
    assert_is_product(model)


def test_declared_shapes_of_results_are_not_trusted():
    model = product_model()
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y0", TensorProto.INT8, [1]))
    assert str(dfrt.load(model).outputs[0].type) == "float32[2, 100]"


@pytest.mark.parametrize("placeholder", ["?", "", "None", -1, None])
def test_placeholders_are_sizes_of_their_own(placeholder):
    model, _ = one_node("Neg", [X])
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("x0", TensorProto.FLOAT, [placeholder] * 2))
    assert_gives(model, {"x0": X}, [-X])


@pytest.mark.parametrize("external", [False, True])
def test_a_graph_outlives_its_files(tmp_path, external):
    onnx.save(product_model(), tmp_path / "m.onnx", save_as_external_data=external)
    graph = dfrt.load(tmp_path / "m.onnx")
    for file in tmp_path.iterdir():
        file.write_bytes(b"")
    assert_is_product(graph)


@pytest.mark.parametrize("external", [False, True])
def test_weights_are_held_once_while_loading(tmp_path, external):
    weights = np.ones((2048, 2048), np.float32)
    onnx.save(one_node("Add", [X[0, :1], weights])[0], tmp_path / "m.onnx", save_as_external_data=external)
    dfrt.load(product_model())
    tracemalloc.start()
    try:
        dfrt.load(tmp_path / "m.onnx")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert weights.nbytes <= peak < 1.1 * weights.nbytes


def test_a_weight_over_2_gb(tmp_path):
    size = 2**31 + 16
    with (tmp_path / "big.bin").open("wb") as file:
        file.seek(size - 1)
        file.write(b"\x07")
    tensor = TensorProto(
        name="w", data_type=TensorProto.UINT8, dims=[size], data_location=TensorProto.EXTERNAL
    )
    tensor.external_data.add(key="location", value="big.bin")
    (tmp_path / "m.onnx").write_bytes(constant_model(tensor).SerializeToString())
    assert dfrt.load(tmp_path / "m.onnx").outputs[0].type.value[-2:].tolist() == [0, 7]


def test_weights_in_a_subfolder_and_a_folder_that_is_a_link(tmp_path):
    save_with_external_data(tmp_path / "real" / "m.onnx", "data/weights.bin")
    (tmp_path / "link").symlink_to(tmp_path / "real")
    assert_is_product(tmp_path / "link" / "m.onnx")
    point_at(tmp_path / "real" / "m.onnx", location="data\\weights.bin")
    assert_is_product(tmp_path / "real" / "m.onnx")


def test_the_layout_of_a_hugging_face_cache(tmp_path):
    save_with_external_data(tmp_path / "blobs" / "1")
    (tmp_path / "blobs" / "weights.bin").rename(tmp_path / "blobs" / "2")
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot" / "m.onnx").symlink_to("../blobs/1")
    (tmp_path / "snapshot" / "weights.bin").symlink_to("../blobs/2")
    assert_is_product(tmp_path / "snapshot" / "m.onnx")


@pytest.mark.parametrize(
    "location", ["../other.bin", "a/../../other.bin", "..\\other.bin", "{}/other.bin", "link", "up/other.bin"]
)
def test_weights_outside_the_folder_are_refused(tmp_path, location):
    path = save_with_external_data(tmp_path / "model" / "m.onnx")
    (path.parent / "weights.bin").rename(tmp_path / "other.bin")
    (path.parent / "link").symlink_to("../other.bin")
    (path.parent / "up").symlink_to("..")
    point_at(path, location=location.format(tmp_path))
    with pytest.raises(dfrt.ModelError, match="the model's folder"):
        dfrt.load(path)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "gone.bin"}, "'gone.bin' is missing"),
        ({"location": "pipe"}, "'pipe' is missing"),
        ({"location": "pointer"}, "Git LFS pointer"),
        ({"offset": "4"}, "truncated"),
        ({"offset": "-4"}, "truncated"),
        ({"offset": "four"}, "four"),
        ({"length": "8"}, "need 40,000 bytes"),
    ],
)
def test_damaged_weight_files(tmp_path, entries, message):
    path = save_with_external_data(tmp_path / "m.onnx")
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "pointer").write_text("version https://git-lfs.github.com/spec/v1\n")
    point_at(path, **entries)
    with pytest.raises(dfrt.ModelError, match=f"tensor 'x1'.*{message}"):
        dfrt.load(path)


def test_external_weights_need_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(dfrt.ModelError, match="load the model by its path"):
        dfrt.load(save_with_external_data(tmp_path / "m.onnx").read_bytes())


def test_the_hub_gives_a_model_with_its_weights(tmp_path, monkeypatch):
    save_with_external_data(tmp_path / "remote" / "onnx" / "m.onnx")
    asked = []

    def download(repository, name, revision):
        asked.append((repository, name, revision))
        target = Path(tmp_path, "commit", name)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(Path(tmp_path, "remote", name).read_bytes())
        return str(target)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert_is_product("hf://org/repo@v1/onnx/m.onnx")
    assert asked == [("org/repo", "onnx/m.onnx", "v1"), ("org/repo", "onnx/weights.bin", "commit")]
    with pytest.raises(dfrt.ModelError, match=r"cannot download none\.onnx from org/repo"):
        dfrt.load("hf://org/repo/none.onnx")


def test_the_hub_names_its_extra_and_its_form(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(dfrt.Error, match=r'pip install "\.\[hub\]"'):
        dfrt.load("hf://org/repo/m.onnx")
    with pytest.raises(dfrt.Error, match="hf://org/repo/file"):
        dfrt.load("hf://org/repo")
