"""nnpackage: a folder or a zip with metadata/MANIFEST, whose connected models become one graph."""

from __future__ import annotations

import json
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from graphlib import CycleError, TopologicalSorter
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from dataflow_rt.errors import ModelError
from dataflow_rt.frontends.companions import will_read
from dataflow_rt.frontends.tflite import is_flatbuffer_model
from dataflow_rt.frontends.tflite.importer import (
    EntryPoint,
    declare_input,
    declare_output,
    entry_point,
    import_model,
    input_aliases,
    with_free_batch,
)
from dataflow_rt.frontends.tflite.node import Node
from dataflow_rt.frontends.tflite.quantized import dequantized, quantized
from dataflow_rt.frontends.tflite.schema import FileOperator, FileTensor, ModelFile
from dataflow_rt.frontends.tflite.scope import Import, Scope
from dataflow_rt.ir.builder import GraphBuilder
from dataflow_rt.ir.dims import Dim
from dataflow_rt.ir.graph import Graph, Operand

MANIFEST = "metadata/MANIFEST"
# Weights hardly compress, so an entry that swells this much, and past a small size, is a zip bomb.
_MOST_SWELLING, _ANY_SWELLING_BYTES = 200, 64 << 20
_ZIP_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OverflowError, OSError)

Read = Callable[[str], bytes]


class Port(NamedTuple):
    """An input or output, which the manifest writes as model:subgraph:index."""

    model: int
    subgraph: int
    position: int

    def __str__(self) -> str:
        return ":".join(map(str, self))


@dataclass(frozen=True)
class _Package:
    """`sources` gives the output that feeds each connected input."""

    files: list[ModelFile]
    inputs: list[Port]
    outputs: list[Port]
    sources: dict[Port, Port]

    def entry(self, port: Port) -> EntryPoint:
        if port.model >= len(self.files):
            raise ModelError(f"{MANIFEST} names {port}, and lists {len(self.files)} models")
        return entry_point(self.files[port.model], index=port.subgraph)

    def tensor(self, port: Port, side: str) -> FileTensor:
        tensors = getattr(self.entry(port).subgraph, side)
        if port.position >= len(tensors):
            raise ModelError(f"{MANIFEST} names {port}, and that model has {len(tensors)} {side}")
        return tensors[port.position]


def read_folder(folder: Path, **options: Any) -> Graph:
    def read(name: str) -> bytes:
        path = folder / _inside(name)
        if not path.is_file():
            raise ModelError(f"the package has no file {name!r}")
        will_read(path)
        return path.read_bytes()

    return _read_package(read, **options)


def read_zip(stream: BinaryIO, **options: Any) -> Graph | None:
    """None if the archive is no nnpackage. Nothing is unpacked to disk."""
    try:
        with zipfile.ZipFile(stream) as archive:
            entries = {_inside(entry.filename): entry for entry in archive.infolist()}
            # The package's own folder may be in the archive too.
            roots = [path.parent.parent for path in entries if path.match(MANIFEST) and len(path.parts) < 4]
            if len(roots) > 1:
                raise ModelError("the archive holds several nnpackages; unpack it, and name one")
            return (
                _read_package(partial(_read_entry, archive, entries, roots[0]), **options) if roots else None
            )
    except _ZIP_DAMAGE as cause:
        raise ModelError(f"the zip archive is damaged or cut short ({cause}); download it again") from cause


def _read_entry(
    archive: zipfile.ZipFile, entries: dict[PurePosixPath, zipfile.ZipInfo], root: PurePosixPath, name: str
) -> bytes:
    if (entry := entries.get(root / _inside(name))) is None:
        raise ModelError(f"the package has no file {name!r}")
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ModelError(f"{name!r} is neither stored nor deflated; unpack the archive first")
    if entry.file_size > max(_MOST_SWELLING * entry.compress_size, _ANY_SWELLING_BYTES):
        raise ModelError(f"{name!r} would swell to {entry.file_size} bytes; if you trust it, unpack it first")
    with archive.open(entry) as stream:
        return stream.read(entry.file_size)


def _inside(name: str) -> PurePosixPath:
    path = PureWindowsPath(name)  # It knows both kinds of slash, and drives.
    if path.anchor or ".." in path.parts or "\0" in name:
        raise ModelError(f"the package names {name!r}, which is outside its folder")
    return PurePosixPath(*path.parts)


def _read_package(read: Read, signature: str | None = None, expose_state: bool = False) -> Graph:
    try:
        manifest = json.loads(read(MANIFEST))
    except (ValueError, RecursionError) as cause:
        raise ModelError(f"{MANIFEST} is not JSON: {cause}") from cause
    if not (names := _list(manifest, "models", str)):
        raise ModelError(f"{MANIFEST} lists no models")
    if str(manifest.get("major-version", 1)) not in ("0", "1"):
        raise ModelError(f"{MANIFEST} has major-version {manifest['major-version']!r}, and 1 is supported")
    inputs, outputs = (list(map(_port, _list(manifest, key, str))) for key in ("pkg-inputs", "pkg-outputs"))
    edges = [
        (_port(target), _port(edge.get("from")))
        for edge in _list(manifest, "model-connect", dict)
        for target in _list(edge, "to", str)
    ]
    if not outputs and not edges:
        return import_model(_read_model(read, names[0]), signature, expose_state)
    if signature is not None or expose_state:
        raise ModelError("a package of connected models has no signatures, and cannot expose its state")
    fed = [*inputs, *(target for target, _ in edges)]
    if len(set(fed)) < len(fed):
        raise ModelError(f"{MANIFEST} feeds input {max(fed, key=fed.count)} twice")
    files = {name: ModelFile(_read_model(read, name)) for name in dict.fromkeys(names)}
    return with_free_batch(
        partial(_join, _Package([files[name] for name in names], inputs, outputs, dict(edges)))
    )


def _read_model(read: Read, name: str) -> bytes:
    if not is_flatbuffer_model(data := read(name)):
        raise ModelError(f"{name!r} is neither a TFLite nor a circle model, and no other kind can run here")
    return data


def _list(holder: Any, key: str, kind: type) -> list[Any]:
    entries = (holder.get(key) or []) if isinstance(holder, dict) else None
    if not isinstance(entries, list) or not all(isinstance(entry, kind) for entry in entries):
        raise ModelError(f"{key!r} in {MANIFEST} must be a list of {'texts' if kind is str else 'objects'}")
    return entries


def _port(text: Any) -> Port:
    parts = str(text).split(":")
    if len(parts) != 3 or not all(part.strip().isdecimal() and len(part) < 10 for part in parts):
        raise ModelError(f"{MANIFEST} has {text!r} where it needs model:subgraph:index")
    return Port(*map(int, parts))


def _join(package: _Package, batch: Dim) -> Graph:
    builder = GraphBuilder("nnpackage")
    given = {port: declare_input(builder, package.tensor(port, "inputs"), batch) for port in package.inputs}
    made: dict[Port, Operand] = {}
    for model, index in _running_order(package):
        subgraph = package.entry(Port(model, index, 0)).subgraph
        scope = Scope(Import(package.files[model], batch), builder)
        ports = [Port(model, index, position) for position in range(len(subgraph.inputs))]
        inputs = [given.get(port) or _connect(package, scope, made, port) for port in ports]
        made |= {Port(model, index, position): x for position, x in enumerate(scope.call(subgraph, inputs))}
    for port in package.outputs:
        declare_output(builder, package.tensor(port, "outputs"), made[port])
    aliases: dict[str, str] = {}
    for port, operand in reversed(given.items()):
        aliases |= input_aliases(package.entry(port).aliases, [(package.tensor(port, "inputs"), operand)])
    return builder.build(aliases)


def _running_order(package: _Package) -> list[tuple[int, int]]:
    sorter: TopologicalSorter[tuple[int, int]] = TopologicalSorter({port[:2]: () for port in package.outputs})
    for target, source in package.sources.items():
        package.tensor(target, "inputs")
        sorter.add(target[:2], source[:2])
    try:
        return list(sorter.static_order())
    except CycleError as cause:
        raise ModelError(f"the models in {MANIFEST} are connected in a circle") from cause


def _connect(package: _Package, scope: Scope, made: dict[Port, Operand], port: Port) -> Operand:
    """The value for an input. Between models that quantise differently, it is converted."""
    if (source := package.sources.get(port)) is None:
        raise ModelError(f"nothing in {MANIFEST} feeds input {port}")
    sent, wanted, x = package.tensor(source, "outputs"), package.tensor(port, "inputs"), made[source]
    if not isinstance(x, Operand):
        raise ModelError(f"output {source} is a resource, not a tensor")
    if (sent.kind, *_encoding(sent)) != (wanted.kind, *_encoding(wanted)):
        node = Node(scope, FileOperator("QUANTIZE", (sent,), (wanted,), {}), wanted.name, (x,))
        try:
            x = quantized(node, dequantized(node, x, sent), wanted)
        except ValueError as cause:
            raise ModelError(f"from {source} to {port}: {cause}") from cause
    pairs = zip(sent.signature, wanted.signature, strict=False)
    clash = len(sent.shape) != len(wanted.shape) or any(a != b for a, b in pairs if min(a, b) >= 0)
    if clash or x.type.dtype != wanted.dtype:
        raise ModelError(
            f"output {source} is {sent.dtype}{list(sent.shape)}, "
            f"and input {port} needs {wanted.dtype}{list(wanted.shape)}"
        )
    return x


def _encoding(tensor: FileTensor) -> list[Any]:
    given = tensor.quantization
    return [] if given is None else [np.ravel(part).tolist() for part in (given.scale, given.zero_point)]
