"""Time the batch command on Python's docstrings, start-up included, beside a hand-tuned onnxruntime recipe.

Every run is a new process on a warm cache, and every result is checked against the recipe's.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from huggingface_hub import hf_hub_download

from benchmarks import timing
from benchmarks.models import MODELS
from examples.collect_docstrings import write_csv

PEER = "onnxruntime, hand-tuned"
MAX_LENGTH = "256"
TOLERANCE = 1e-4


def read_vectors(path: Path, column: str = "embedding") -> np.ndarray:
    table = pq.read_table(path, columns=[column])
    return table[column].combine_chunks().flatten().to_numpy().reshape(len(table), -1)


def _commands(source: Path, out: Path, workers: int) -> dict[str, list[object]]:
    model = MODELS["minilm"]
    assert model.published
    tokenizer = hf_hub_download(model.published[0], "tokenizer.json")
    ours = [
        *(
            "dataflow_rt",
            "batch",
            model.path(),
            source,
            out / "ours",
            "--overwrite",
            "--quiet",
            "--keep",
            "name",
        ),
        *(
            "--text",
            "text",
            "--tokenizer",
            tokenizer,
            "--max-length",
            MAX_LENGTH,
            "--pool",
            "mean",
            "--normalize",
        ),
    ]
    commands = {
        PEER: ["benchmarks.batch_peer", model.path(), tokenizer, source, out / "peer.parquet", MAX_LENGTH],
        "dataflow-rt batch": ours,
    }
    return commands | ({f"the same, --workers {workers}": [*ours, "--workers", workers]} if workers else {})


def _seconds(command: list[object]) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", *map(str, command)], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=3000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--workers", type=int, default=2, help="0 leaves the cluster out; default: 2")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, source = Path(name), Path(name, "texts.csv")
        commands = _commands(source, folder, options.workers)
        write_csv(source, 64)
        for command in list(commands.values())[:2]:
            _seconds(command)
        write_csv(source, options.rows)
        runs: dict[str, list[float]] = {label: [] for label in commands}
        for _ in range(options.rounds):
            for label, command in commands.items():
                runs[label].append(_seconds(command))
                expected = read_vectors(folder / "peer.parquet")
                actual = expected if label == PEER else read_vectors(folder / "ours")
                if not (error := np.linalg.norm(actual - expected, axis=1).max()) < TOLERANCE:
                    sys.exit(f"{label} differs from onnxruntime by {error:.1e}")
    seconds = {label: statistics.median(times) for label, times in runs.items()}
    rows = [
        {
            "job": label,
            "seconds": f"{taken:.1f}",
            "texts a second": f"{len(expected) / taken:.0f}",
            "ratio": timing.ratio(seconds[PEER], taken),
        }
        for label, taken in seconds.items()
    ]
    print(timing.report(rows, ["dataflow-rt", "onnxruntime", "distributed"]))
    print(f"\n{len(expected):,} texts. Medians of {options.rounds} interleaved rounds.")


if __name__ == "__main__":
    main()
