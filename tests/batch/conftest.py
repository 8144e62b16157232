import pytest

from dataflow_rt.batch import chunks, commits
from tests.batch import jobs


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def tokenizer(tmp_path):
    return jobs.save_tokenizer(tmp_path / "tokenizer.json")


@pytest.fixture
def small_parts(monkeypatch):
    """Chunks of a few rows, each committed at once."""
    monkeypatch.setattr(chunks, "_MOST_ROWS", 16)
    monkeypatch.setattr(commits, "COMMIT_SECONDS", 0)
    monkeypatch.setattr(commits, "PARTS_AHEAD", 2)  # As on many cores.


@pytest.fixture
def calls(monkeypatch):
    """The shape of the first input in each call of a model."""
    from dataflow_rt import CompiledModel

    shapes, run = [], CompiledModel.run

    def recording(self, inputs):
        shapes.append(next(iter(inputs.values())).shape)
        return run(self, inputs)

    monkeypatch.setattr(CompiledModel, "run", recording)
    return shapes
