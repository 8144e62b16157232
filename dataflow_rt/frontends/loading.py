"""Finds a model, tells its format from its first bytes, and hands it to that format's frontend."""

from __future__ import annotations

import io
import os
import sys
from pathlib import Path
from typing import Any, BinaryIO

from dataflow_rt.errors import ModelError
from dataflow_rt.frontends.hub import HUB_SCHEME, download
from dataflow_rt.frontends.tflite import is_flatbuffer_model
from dataflow_rt.ir.graph import Graph

# What people pass by mistake, by how it begins. None of these can begin a model.
_NOT_MODELS = {
    b"version https://git-lfs": "a Git LFS pointer, not the model itself; run `git lfs pull`",
    b"<": "an HTML or XML page, not a model; download the raw file",
    b"{": "JSON, not a model; pass the .onnx file",
    b"PK\x03\x04": "a zip archive or a PyTorch checkpoint, not an nnpackage; unpack it, or export it to ONNX",
    b"\x1f\x8b": "compressed with gzip; unpack it",
    b"\x89HDF": "an HDF5 or Keras file; export it to ONNX",
    b"GGUF": "a GGUF file; export the model to ONNX",
}


def load(source: Any, *, signature: str | None = None, expose_state: bool = False) -> Graph:
    """Read a model from a path, `hf://org/repo/file`, bytes or an `onnx.ModelProto`.

    The graph holds its own copy of the weights, so the files may change or go afterwards.
    For TFLite and circle, `signature` chooses an entry point, and `expose_state` makes each variable an
    input and an output. Otherwise every run starts from the variables' first values.
    """
    options = {name: x for name, x in (("signature", signature), ("expose_state", expose_state)) if x}
    source = locate(source)
    if not isinstance(source, bytes | bytearray | memoryview | Path):
        _refuse_options(options)
    if isinstance(source, Graph):
        return source
    if isinstance(source, bytes | bytearray | memoryview):
        return _read(io.BytesIO(source), None, options)
    if isinstance(source, Path):
        return _read_file(source, options)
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


def _refuse_options(options: dict[str, Any]) -> None:
    if options:
        raise ModelError(f"{next(iter(options))} is only for TFLite and circle files")


def _read_file(path: Path, options: dict[str, Any]) -> Graph:
    try:
        if path.is_dir() and (path / "metadata" / "MANIFEST").exists():
            from dataflow_rt.frontends.nnpackage import read_folder

            return read_folder(path, **options)
        if not path.is_file():
            raise ModelError("it is not a file; name the model's file" if path.exists() else "no such file")
        with path.open("rb") as stream:
            return _read(stream, path, options)
    except OSError as cause:
        raise ModelError(f"cannot load {path}: {cause}") from cause
    except ModelError as cause:
        raise ModelError(f"cannot load {path}: {cause}") from cause.__cause__


def _read(stream: BinaryIO, path: Path | None, options: dict[str, Any]) -> Graph:
    head = stream.read(64)
    if not head:
        raise ModelError("the model is empty (0 bytes); download or export it again")
    if is_flatbuffer_model(head):
        from dataflow_rt.frontends.tflite.importer import import_model

        stream.seek(0)
        return import_model(stream.read(), **options)
    if head.startswith(b"PK"):
        from dataflow_rt.frontends.nnpackage import read_zip

        if graph := read_zip(stream, **options):
            return graph
    for start, what in _NOT_MODELS.items():
        if head.startswith(start):
            raise ModelError(f"this is {what}")
    _refuse_options(options)
    # ONNX has no magic number, so it comes last.
    from dataflow_rt.frontends.onnx.reader import read_model

    return read_model(stream, path)
