"""Time each source format, `predict`, and each command, on a small perceptron so that the rest shows.

The peers are the plain scripts that a user would write around onnxruntime. Above 1, we are faster.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet as pq

import dataflow_rt as dfrt
from benchmarks import peers, timing
from benchmarks.batch import read_vectors
from benchmarks.batch_scale import CLASSES, FEATURES, save_perceptron

Rows = list[dict[str, object]]
COLUMNS = [f"x{index}" for index in range(FEATURES)]


def _features(count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 1000, (count, FEATURES)).astype(np.float32) / 8


def _frame(x: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame(x, columns=COLUMNS)


def _matrix(table: pa.Table) -> np.ndarray:
    return np.column_stack(table.columns).astype(np.float32)


# For each format: how to write it, how the peer reads it, and our option that finds the features.
_FORMATS: dict[str, tuple[Callable[[Path, np.ndarray], Any], Callable[[Path], np.ndarray], Any]] = {
    "parquet": (
        lambda path, x: _frame(x).to_parquet(path),
        lambda path: _matrix(pq.read_table(path)),
        COLUMNS,
    ),
    "csv": (
        lambda path, x: _frame(x).to_csv(path, index=False),
        lambda path: _matrix(pyarrow.csv.read_csv(path)),
        COLUMNS,
    ),
    "jsonl": (
        lambda path, x: _frame(x).to_json(path, orient="records", lines=True),
        lambda path: _matrix(pyarrow.json.read_json(path)),
        COLUMNS,
    ),
    "npy": (np.save, np.load, ["array"]),
    "npz": (lambda path, x: np.savez(path, x=x), lambda path: np.load(path)["x"], ["x"]),
}


def _compared(ours: timing.Call, peer: timing.Call, options: argparse.Namespace) -> dict[str, object]:
    seconds = timing.interleave({"ours": ours, "peer": peer}, options.rounds)
    cells = {f"{name}, ms": timing.milliseconds(value) for name, value in seconds.items()}
    return {**cells, "ratio": timing.ratio(seconds["peer"], seconds["ours"])}


def _script(session: Any, read: Callable[[Path], np.ndarray], source: Path, out: Path) -> None:
    x = read(source)
    y = np.concatenate([session.run(None, {"x": x[at : at + 4096]})[0] for at in range(0, len(x), 4096)])
    pq.write_table(pa.table({"y": pa.FixedSizeListArray.from_arrays(y.ravel(), CLASSES)}), out)


def sources(options: argparse.Namespace) -> Rows:
    """`run_batch`, beside a script that reads the whole file with PyArrow or NumPy."""
    rows: Rows = []
    folder, session = options.folder, peers.onnxruntime_session(options.model, 0)
    with dfrt.compile(options.model) as model:
        for name, (write, read, columns) in _FORMATS.items():
            for count in options.rows:
                write(source := folder / f"source.{name}", _features(count))
                settings = {"inputs": {"x": columns}, "overwrite": True, "progress": False}
                ours = partial(dfrt.run_batch, model, source, folder / "out", **settings)
                peer = partial(_script, session, read, source, folder / "peer.parquet")
                rows.append({"source": name, "rows": f"{count:,}", **_compared(ours, peer, options)})
                found, expected = (read_vectors(folder / out, "y") for out in ("out", "peer.parquet"))
                np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())
    return rows


def predict(options: argparse.Namespace) -> Rows:
    """`predict`, beside `map_blocks` and `map_partitions` over a single-threaded session."""
    rows: Rows = []
    session = peers.onnxruntime_session(options.model, 1)

    def block(x: np.ndarray) -> np.ndarray:
        return session.run(None, {"x": x})[0]

    def partition(frame: pd.DataFrame) -> pd.DataFrame:
        return pd.DataFrame({"y": list(block(frame.to_numpy()))}, frame.index)

    partition.__dask_tokenize__ = lambda: "partition"  # type: ignore[attr-defined]  # A session does not pickle.
    with dfrt.compile(options.model) as model:
        for count in options.rows:
            x = _features(count)
            array, frame = da.from_array(x, (-(-count // 8), -1)), dd.from_pandas(_frame(x), 8)
            pairs = {
                "array": (dfrt.predict(model, array), array.map_blocks(block, meta=x[:0])),
                "dataframe": (
                    dfrt.predict(model, frame, inputs={"x": COLUMNS}),
                    frame.map_partitions(partition, meta={"y": object}),
                ),
            }
            for name, (ours, peer) in pairs.items():
                cells = _compared(ours.compute, peer.compute, options)
                rows.append({"collection": name, "rows": f"{count:,}", **cells})
    return rows


def commands(options: argparse.Namespace) -> Rows:
    """Seconds for each whole command, with warm caches."""
    rows: Rows = []
    for count in options.rows:
        np.savez(options.folder / "x.npz", x=(x := _features(count)))
        np.savez(options.folder / "data.npz", x=x / 125, target=np.arange(count) % CLASSES)
        lines = {
            "--help": [],
            "run": [options.model, "x.npz", "-o", "y.npz"],
            "batch": [options.model, "x.npz", "scores", "--overwrite"],
            "inspect": [options.model, "--inputs", "x.npz"],
            "profile": [options.model, "--inputs", "x.npz", "--runs", "1"],
            "train": [options.model, "data.npz", "--batch-size", "256"],
        }
        run = partial(subprocess.run, cwd=options.folder, check=True, capture_output=True)
        calls = {
            name: partial(run, [sys.executable, "-m", "dataflow_rt", name, *lines[name]]) for name in lines
        }
        seconds = timing.interleave(calls, options.rounds)
        rows.append({"rows": f"{count:,}", **{name: f"{value:.2f}" for name, value in seconds.items()}})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", type=int, default=[1000, 300_000], help="default: 1000 300000")
    parser.add_argument("--rounds", type=int, default=3, help="timed turns for each call; default: 3")
    with tempfile.TemporaryDirectory() as folder:
        save_perceptron(model := Path(folder, "perceptron.onnx"))
        parser.set_defaults(folder=Path(folder), model=model)
        timing.print_sections(parser, [sources, predict, commands], ["dataflow-rt", "onnxruntime", "pyarrow"])


if __name__ == "__main__":
    main()
