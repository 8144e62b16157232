"""What a user is told: about missing extras, beside the progress bar, and in a poor locale."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import dataflow_rt as dfrt
from dataflow_rt.extras import MODULES_OF_EXTRA, require
from dataflow_rt.progress import LOGGER, announce
from tests.batch.jobs import command, linear, save_linear, save_rows


@pytest.mark.parametrize("extra", MODULES_OF_EXTRA)
def test_a_missing_module_names_an_extra_that_exists(extra, monkeypatch):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert extra in project["optional-dependencies"]
    for module in MODULES_OF_EXTRA[extra]:
        monkeypatch.setitem(sys.modules, module, None)
        with pytest.raises(dfrt.Error, match=rf'{module}.* pip install "\.\[{extra}\]" in a clone'):
            require("this", module)


def test_a_notice_during_a_job_gets_a_line_of_its_own(tmp_path, out, monkeypatch, capsys):
    def preprocess(row):
        announce("said in a job")
        return row["x"]

    monkeypatch.setattr(LOGGER, "propagate", False)  # Away from pytest's handlers.
    dfrt.run_batch(linear(), save_rows(tmp_path / "a.parquet", 2), out, preprocess=preprocess)
    assert "dataflow-rt: said in a job" in capsys.readouterr().err.splitlines()
    assert not LOGGER.handlers


def test_a_summary_is_printed_whatever_the_locale(tmp_path, out):
    (tmp_path / "a.csv").write_text('x\n"[1, 2, 3]"\ncafé\n', "utf-8")
    line = command(save_linear(tmp_path / "m.onnx"), tmp_path / "a.csv", out)
    finished = subprocess.run(line, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert finished.returncode == 3 and rb"holds 'caf\xe9'" in finished.stdout
