"""`dataflow-rt run`."""

import io
import os
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import dataflow_rt as dfrt
from dataflow_rt.array_files import read_arrays, write_arrays
from dataflow_rt.cli import main
from tests.core.checks import assert_close, normal, reference
from tests.core.models import small_inception

IMAGE = normal(2, 3, 9, 9)
COMMAND = ["run", "model.onnx", "in.npz", "-o", "out.npz"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.onnx").write_bytes(small_inception().SerializeToString())
    np.savez("in.npz", image=IMAGE)


def assert_written(path="out.npz"):
    with np.load(path) as outputs:
        assert_close(dict(outputs), reference(dfrt.load("model.onnx"), {"image": IMAGE}))


def saved(save, *arrays, **named):
    save(file := io.BytesIO(), *arrays, **named)
    return file.getvalue()


def zipped(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, contents in members.items():
            archive.writestr(name, contents)
    return file.getvalue()


def test_the_module_runs_a_model_and_lists_its_outputs():
    assert "float32[2, 10]" in subprocess.check_output(
        [sys.executable, "-m", "dataflow_rt", *COMMAND], text=True
    )
    assert_written()


NPY = saved(np.save, IMAGE)
GOOD = {
    "compressed": saved(np.savez_compressed, image=IMAGE),
    "float64 by columns": saved(np.savez, image=np.asfortranarray(IMAGE, ">f8")),
    "zipped by macOS": zipped({"image.npy": NPY, "__MACOSX/._image.npy": b"\0\5\26\7", ".DS_Store": b"\0"}),
}
BAD = {
    "empty": (b"", "not an .npz"),
    "one array": (NPY, "not an .npz"),
    "truncated": (GOOD["compressed"][:-40], "not an .npz"),
    "pickle": (pickle.dumps({"image": IMAGE}), "not an .npz"),
    "objects": (saved(np.savez, image=np.array([{}])), "plain arrays"),
    "short array": (zipped({"image.npy": NPY[:-8]}), "not an .npz"),
    "broken header": (zipped({"image.npy": NPY.replace(b"}", b"(", 1)}), "not an .npz"),
    "absurd shape": (zipped({"image.npy": NPY.replace(b"9), }" + b" " * 14, b"9" * 15 + b"), }")}), "in.npz"),
    "not arrays": (zipped({"image.txt": b"1 2 3"}), "'image' is missing"),
    "unnamed": (saved(np.savez, IMAGE), "no input 'arr_0'; the model takes 'image'"),
    "wrong shape": (saved(np.savez, image=IMAGE[0]), "got shape [3, 9, 9]"),
}


@pytest.mark.parametrize("name", GOOD)
def test_any_form_of_the_inputs_is_read(name):
    Path("in.npz").write_bytes(GOOD[name])
    assert main([*COMMAND, "--executor", "dataflow", "--threads", "1"]) == 0
    assert_written()


@pytest.mark.parametrize("name", BAD)
def test_bad_inputs_are_refused_and_the_old_outputs_kept(name, capsys):
    contents, message = BAD[name]
    Path("in.npz").write_bytes(contents)
    Path("out.npz").write_bytes(b"old")
    assert main(COMMAND) == 1
    assert message in capsys.readouterr().err
    assert Path("out.npz").read_bytes() == b"old" and len(os.listdir()) == 3


def test_a_file_with_any_byte_of_its_structure_damaged_is_read_or_refused():
    whole, refused = saved(np.savez_compressed, x=np.arange(3)), 0
    for position in range(len(whole)):
        for change in 1, 12, 0xFF:
            Path("in.npz").write_bytes(
                whole[:position] + bytes([whole[position] ^ change]) + whole[position + 1 :]
            )
            try:
                assert all(x.tolist() == [0, 1, 2] for x in read_arrays(Path("in.npz")).values())
            except dfrt.InputError:
                refused += 1
    assert refused > len(whole)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.onnx in.npz -o out.npz", "absent.onnx"),
        ("model.onnx absent.npz -o out.npz", "absent.npz"),
        ("in.npz model.onnx -o out.npz", "not an .npz"),
        ("model.onnx in.npz -o ./in.npz", "also being read"),
        ("model.onnx in.npz -o model.onnx", "also being read"),
        ("model.onnx in.npz -o absent/out.npz", "no folder absent"),
        ("model.onnx in.npz -o .", "not a plain file"),
        ("model.onnx in.npz -o pipe", "not a plain file"),
        ("model.onnx in.npz -o out.npz --threads 0", "threads"),
    ],
)
def test_bad_arguments_are_refused_and_nothing_is_written(arguments, message, capsys):
    os.mkfifo("pipe")
    assert main(["run", *arguments.split()]) == 1
    assert message in capsys.readouterr().err
    assert sorted(os.listdir()) == ["in.npz", "model.onnx", "pipe"] and Path("pipe").is_fifo()


def test_outputs_of_any_name_and_type_are_written_without_pickles():
    arrays = {
        "file": np.array(["a", "é"], object),
        "a/b:0": np.array([1.5], ml_dtypes.bfloat16),
        "a": np.array([15], ml_dtypes.uint4),
        "a.npy": np.array(True),
    }
    write_arrays(Path("out.npz"), arrays)
    read = read_arrays(Path("out.npz"))
    assert {name: x.tolist() for name, x in read.items()} == {name: x.tolist() for name, x in arrays.items()}
