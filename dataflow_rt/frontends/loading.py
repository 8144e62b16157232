"""Finds a model, tells its format from its first bytes, and hands it to that format's frontend."""

from __future__ import annotations

import io
import os
import sys
from pathlib import Path
from typing import Any, BinaryIO

from dataflow_rt.errors import ModelError
from dataflow_rt.frontends.hub import HUB_SCHEME, download
from dataflow_rt.ir.graph import Graph

# What people pass by mistake, by how it begins. None of these can begin a model.
_NOT_MODELS = {
    b"version https://git-lfs": "a Git LFS pointer, not the model itself; run `git lfs pull`",
    b"<": "an HTML or XML page, not a model; download the raw file",
    b"{": "JSON, not a model; pass the .onnx file",
    b"PK\x03\x04": "a zip archive or a PyTorch checkpoint; unpack it, or export it to ONNX",
    b"\x1f\x8b": "compressed with gzip; unpack it",
    b"\x89HDF": "an HDF5 or Keras file; export it to ONNX",
    b"GGUF": "a GGUF file; export the model to ONNX",
}


def load(source: Any) -> Graph:
    """Read a model from a path, `hf://org/repo/file`, bytes or an `onnx.ModelProto`.

    The graph holds its own copy of the weights, so the files may change or go afterwards.
    """
    source = locate(source)
    if isinstance(source, Graph):
        return source
    if isinstance(source, bytes | bytearray | memoryview):
        return _read(io.BytesIO(source), None)
    if isinstance(source, Path):
        return _read_file(source)
    # Whoever holds a ModelProto has imported onnx already.
    if "onnx" in sys.modules and isinstance(source, sys.modules["onnx"].ModelProto):
        from dataflow_rt.frontends.onnx.reader import import_model

        return import_model(source)
    raise ModelError(
        f"a model is a path, hf://org/repo/file, bytes, an onnx.ModelProto or a Graph, "
        f"not {type(source).__name__}"
    )


def locate(source: Any, weights: bool = True) -> Any:
    """The local `Path` of a model given by path or `hf://` address. Any other source is returned as it is.

    Without `weights`, only the model's own file is downloaded, and it is not parsed.
    """
    if isinstance(source, str) and source.startswith(HUB_SCHEME):
        return download(source, weights)
    return Path(source) if isinstance(source, str | os.PathLike) else source


def _read_file(path: Path) -> Graph:
    try:
        if not path.is_file():
            raise ModelError("it is not a file; name the model's file" if path.exists() else "no such file")
        with path.open("rb") as stream:
            return _read(stream, path)
    except OSError as cause:
        raise ModelError(f"cannot load {path}: {cause}") from cause
    except ModelError as cause:
        raise ModelError(f"cannot load {path}: {cause}") from cause.__cause__


def _read(stream: BinaryIO, path: Path | None) -> Graph:
    head = stream.read(64)
    if not head:
        raise ModelError("the model is empty (0 bytes); download or export it again")
    for start, what in _NOT_MODELS.items():
        if head.startswith(start):
            raise ModelError(f"this is {what}")
    # ONNX has no magic number, so it comes last.
    from dataflow_rt.frontends.onnx.reader import read_model

    return read_model(stream, path)
