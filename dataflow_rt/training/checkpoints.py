"""Checkpoints: an .npz file of plain arrays, one of which is a header in JSON."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dataflow_rt.array_files import read_arrays, write_arrays
from dataflow_rt.errors import Error
from dataflow_rt.ir.graph import Graph
from dataflow_rt.staging import replacing_durably

FORMAT = "dataflow-rt checkpoint"
VERSION = 1
_HEADER = "header"


@dataclass(frozen=True)
class Header:
    """`model` is the digest of all that the checkpoint does not hold. `notes` are the caller's."""

    model: str
    optimizer: str
    steps: int
    notes: dict[str, Any]


def frozen_digest(graph: Graph) -> str:
    digest = hashlib.sha256(" ".join(operation.type for operation in graph.operations).encode())
    for constant in graph.constants():
        if not (value := constant.type.contents).dtype.hasobject:
            digest.update(value.ravel().view(np.uint8).data)
    return digest.hexdigest()


def write_checkpoint(path: Path, header: Header, arrays: Mapping[str, np.ndarray]) -> None:
    try:
        text = json.dumps({"format": FORMAT, "version": VERSION, **asdict(header)})
    except (TypeError, ValueError) as cause:
        raise Error(f"a checkpoint's notes must be plain JSON: {cause}") from cause
    with replacing_durably(path) as draft:
        write_arrays(draft, {_HEADER: np.frombuffer(text.encode(), np.uint8), **arrays})


def read_checkpoint(path: Path) -> tuple[Header, dict[str, np.ndarray]]:
    try:
        arrays = read_arrays(path)
    except OSError as cause:
        raise Error(f"cannot read the checkpoint {path}: {cause.strerror}") from cause
    try:
        fields = json.loads(arrays.pop(_HEADER).tobytes())
        if fields.pop("format") != FORMAT:
            raise ValueError("another format")
        if (version := fields.pop("version")) != VERSION:
            raise Error(f"{path} has checkpoint format {version}, and this release reads {VERSION}; upgrade")
        header = Header(**fields)
        if type(header.steps) is not int or header.steps < 0 or not isinstance(header.notes, dict):
            raise ValueError("a damaged header")
    except (KeyError, ValueError, TypeError, AttributeError) as cause:
        raise Error(f"{path} is not a checkpoint of dataflow-rt, or is damaged") from cause
    return header, arrays
