"""The examples, run as a user would run them, on tiny models."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper
from PIL import Image

from tests.batch.jobs import TABLE, WORDS, read, save_onnx, texts

EXAMPLES = Path(__file__).parent.parent.parent / "examples"


def example(name, *arguments):
    finished = subprocess.run([sys.executable, EXAMPLES / name, *arguments], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def save_lookup(path, table=TABLE):
    nodes = [helper.make_node("Gather", ["table", "input_ids"], ["hidden"])]
    inputs = [("input_ids", TensorProto.INT64, ["n", "length"])]
    return save_onnx(path, nodes, inputs, ["hidden"], {"table": table})


def test_embedding_a_csv_and_searching_it(tmp_path, tokenizer, out):
    model = save_lookup(tmp_path / "m.onnx")
    example("collect_docstrings.py", tmp_path / "a.csv", "--rows", "50")
    with (tmp_path / "a.csv").open("a", newline="") as file:
        file.write("007,blue fish\r\n")
    assert "51 good, 0 bad" in example("embed_texts.py", model, tmp_path / "a.csv", out)
    assert read(out)["name"][0] == "abc"
    assert "blue fish\n  1.00  007: blue fish" in example("search_embeddings.py", model, out, "blue fish")


def test_classifying_photos_on_two_workers(tmp_path, out):
    nodes = [helper.make_node("ReduceMean", ["x"], ["logits"], axes=[2, 3], keepdims=0)]
    model = save_onnx(tmp_path / "m.onnx", nodes, [("x", TensorProto.FLOAT, ["n", 3, 8, 8])], ["logits"], {})
    (tmp_path / "labels.txt").write_text("red\ngreen\nblue\n")
    (tmp_path / "photos").mkdir()
    for index, colour in enumerate(["red", "blue", "blue"] * 20):
        Image.new("RGB", (40, 30), colour).save(tmp_path / "photos" / f"{index}.jpg")
    printed = example("classify_photos.py", model, tmp_path / "labels.txt", tmp_path / "photos", out)
    assert "    40  blue\n    20  red" in printed
    np.testing.assert_allclose(np.sum(read(out)["scores"], axis=1), 1, rtol=1e-5)


def test_each_of_64_concurrent_callers_gets_its_own_answers(tmp_path, tokenizer):
    model = save_lookup(tmp_path / "m.onnx", TABLE[:-1])  # The last word is then out of range.
    asked = texts(4 * 64, longest=12)
    (tmp_path / "lines.txt").write_text("\n".join(asked), "utf-8")
    printed = example("serve_asyncio.py", model, tokenizer, tmp_path / "lines.txt")
    replies = list(map(json.loads, printed.splitlines()))
    assert sorted(reply["text"] for reply in replies) == sorted(asked)
    for reply in replies:
        if WORDS[-1] in reply["text"]:
            assert "Gather" in reply["error"]
        else:
            mean = TABLE[[WORDS.index(word) for word in ["[CLS]", *reply["text"].split()]]].mean(axis=0)
            np.testing.assert_allclose(reply["embedding"], mean / np.linalg.norm(mean), atol=1e-6)
