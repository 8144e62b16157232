"""Names a model by what its user gave. Unlike an artifact's name, that is the same in every release."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from dataflow_rt.frontends.companions import listening
from dataflow_rt.ir.graph import Graph, Operand
from dataflow_rt.ops.registry import find_operator
from dataflow_rt.runtime.source_index import file_digest

_UNKNOWN_SIZE = re.compile(r"\?[0-9a-f]+")


@contextmanager
def fingerprinting(source: Any) -> Iterator[set[str]]:
    """The digests of a local source, joined by those of the weight files that are read inside the block."""
    digests: set[str] = set()

    def note(path: Path) -> None:
        with suppress(OSError):  # Loading says best what is wrong with the file.
            digests.add(file_digest(path))

    if isinstance(source, Path):
        note(source)
    else:
        digest = hashlib.sha256()
        for piece in _graph_pieces(source) if isinstance(source, Graph) else [source]:
            digest.update(piece)
        digests.add(digest.hexdigest())
    with listening(note):
        yield digests


def _graph_pieces(graph: Graph) -> Iterator[Any]:
    numbers: dict[Operand | None, int] = {None: 0}

    def refer(*operands: Operand | None) -> Iterator[Any]:
        for operand in operands:
            if operand is not None and operand not in numbers:
                numbers[operand] = len(numbers)
                yield from _pieces(operand.type.value if operand.is_constant else None)
                if operand.quantization:
                    yield from _pieces([operand.quantization.scale, operand.quantization.zero_point])
            yield b"#%d" % numbers[operand]

    yield from _pieces([[f"{x.name} {x.type}" for x in graph.inputs], graph.output_names])
    yield from refer(*graph.inputs)
    for operation in graph.operations:
        yield operation.type.encode()
        yield from refer(*operation.inputs, *operation.outputs)
        # A later release may add attributes, with defaults that change nothing.
        defaults = getattr(find_operator(operation.type).compute, "__kwdefaults__", None) or {}
        for name, value in sorted(operation.attributes.items()):
            if name not in defaults or repr(value) != repr(defaults[name]):
                yield from _pieces([name, value])
    yield from refer(*graph.outputs)


def _pieces(value: Any) -> Iterator[Any]:
    if isinstance(value, Graph):
        yield from _graph_pieces(value)
    elif isinstance(value, np.ndarray):
        yield f"{value.dtype}{value.shape}".encode()
        yield ascii(value.tolist()).encode() if value.dtype.hasobject else value.ravel().view(np.uint8).data
    elif isinstance(value, list | tuple):
        for part in value:
            yield from _pieces(part)
        yield b";"
    else:
        yield _UNKNOWN_SIZE.sub("?", f"{value!a},").encode()
