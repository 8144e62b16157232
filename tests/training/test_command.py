import re

import numpy as np
import pytest

import dataflow_rt as dfrt
from dataflow_rt.cli import main
from dataflow_rt.frontends.onnx.writer import write_model
from tests.training.models import batch, classifier

ADAM = ("--optimizer", "adam", "--learning-rate", "0.02", "--batch-size", "4", "--epochs", "4")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model(classifier(), tmp_path / "model.onnx")
    inputs, target = batch(10)
    np.savez("data.npz", **inputs, target=target)
    return tmp_path


def train(*options):
    return main(["train", "model.onnx", "data.npz", *options])


def test_it_shows_progress_and_writes_the_model(folder, capsys):
    assert train(*ADAM) == 0
    lines = re.findall(r"epoch (\d)/4  step 3/3  loss (\S+)", capsys.readouterr().out)
    assert [epoch for epoch, _ in lines] == list("1234") and float(lines[-1][1]) < float(lines[0][1]) / 2
    assert dfrt.load(folder / "model.tuned.onnx").output_names == ("y",)


def test_an_interrupted_run_resumes_to_the_same_file(folder, monkeypatch, capsys):
    train(*ADAM, "-o", "unbroken.onnx")
    step = dfrt.Trainer.step

    def interrupted(trainer, *batch):
        if trainer.steps == 5:
            raise KeyboardInterrupt
        return step(trainer, *batch)

    with monkeypatch.context() as patch:
        patch.setattr(dfrt.Trainer, "step", interrupted)
        assert train(*ADAM, "--checkpoint", "saved") == 130
    assert train(*ADAM, "--checkpoint", "saved", "--seed", "1") == 1
    assert train(*ADAM, "--checkpoint", "saved") == 0
    errors = capsys.readouterr().err
    assert "a different seed" in errors and "resuming after step 5" in errors
    assert (folder / "model.tuned.onnx").read_bytes() == (folder / "unbroken.onnx").read_bytes()


def test_a_loss_that_is_not_finite_leaves_the_model(folder, capsys):
    before = (folder / "model.onnx").read_bytes()
    assert train("--learning-rate", "1e30", "--epochs", "9", "-o", "model.onnx") == 1
    assert "lower the learning rate" in capsys.readouterr().err
    assert (folder / "model.onnx").read_bytes() == before


def test_a_fixed_batch_size_is_followed(folder, capsys):
    write_model(classifier(batch=3), folder / "model.onnx")
    assert train() == 0
    assert "step 3/3" in capsys.readouterr().out


def test_it_lists_the_weights_with_no_data_and_no_gradient(folder, capsys):
    write_model(classifier(last="Atan"), folder / "model.onnx")
    assert main(["train", "model.onnx", "--list-weights", "--freeze", "body.*"]) == 0
    assert capsys.readouterr().out == "head.weight: float32[3, 54]\nhead.bias: float32[3]\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--target", "labels"], "has no array 'labels'"),
        (["-o", "data.npz"], "also being read"),
        (["--checkpoint", "model.onnx"], "also being read"),
        (["-o", "absent/tuned.onnx"], "no folder absent"),
        (["--checkpoint-every", "2"], "needs --checkpoint"),
        (["--train", "tail.*"], "no weight matches"),
        (["--loss", "mse"], "the target must be numbers of shape [10, 3]"),
    ],
)
def test_mistakes_are_refused_with_nothing_written(options, message, folder, capsys):
    assert train(*options) == 1
    assert message in capsys.readouterr().err
    assert sorted(path.name for path in folder.iterdir()) == ["data.npz", "model.onnx"]
