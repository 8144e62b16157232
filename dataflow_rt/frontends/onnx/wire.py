"""Parses a model file without its large weights.

Protobuf would hold every weight twice (the file's bytes and the message) before we made our own arrays.
So the file is walked first, and each large `raw_data` is replaced by a note of where it lies.
"""

from __future__ import annotations

import io
from typing import BinaryIO

from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto

from dataflow_rt.errors import ModelError
from dataflow_rt.frontends.onnx.limits import DEEPEST_NESTING, LARGEST_STRUCTURE_BYTES, MOST_NODES

# The `external_data` key of such a note. Its value is an offset into the model file itself.
EMBEDDED_AT = "dataflow-rt:embedded-at"

_LARGE_BYTES = 16 * 1024
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}

# The fields that lead to weights, by their numbers in onnx.proto.
_LEADS_TO = {
    ("model", 7): "graph",
    ("graph", 1): "node",
    ("graph", 5): "tensor",
    ("node", 5): "attribute",
    ("attribute", 5): "tensor",
    ("attribute", 6): "graph",
    ("tensor", 9): "raw_data",
}
# Past this many fields a message is a long list of numbers or strings, which protobuf reads faster.
_MOST_FIELDS = {"graph": MOST_NODES, "model": 10_000, "node": 1000, "attribute": 100, "tensor": 100}


def parse_model(stream: BinaryIO) -> ModelProto:
    size = stream.seek(0, io.SEEK_END)
    stream.seek(0)
    try:
        return ModelProto.FromString(_without_weights(stream, size, "model", 0))
    except DecodeError as cause:
        raise _unreadable(f"it is damaged, or its subgraphs nest over {DEEPEST_NESTING} deep") from cause


def _without_weights(stream: BinaryIO, end: int, message: str, depth: int) -> bytes:
    kept = bytearray()

    def keep(start: int, stop: int) -> None:
        if len(kept) + stop - start > LARGEST_STRUCTURE_BYTES:
            raise ModelError("the model is over 2 GB without its raw weights; save it with external data")
        stream.seek(start)
        kept.extend(stream.read(stop - start))

    copied_to = stream.tell()
    for _ in range(_MOST_FIELDS[message]):
        start = stream.tell()
        if start >= end:
            break
        tag = _read_varint(stream)
        length = _payload_length(stream, tag)
        stop = stream.tell() + length
        if stop > end:
            raise _unreadable(f"it is truncated or damaged: it ends {stop - end:,} bytes too soon")
        inner = _LEADS_TO.get((message, tag >> 3))
        if inner and length >= _LARGE_BYTES and depth < 3 * DEEPEST_NESTING:
            if inner == "raw_data":
                field = _note(stream.tell(), length)
            else:
                payload = _without_weights(stream, stop, inner, depth + 1)
                field = _varint(tag) + _varint(len(payload)) + payload
            keep(copied_to, start)
            kept += field
            copied_to = stop
        stream.seek(stop)
    keep(copied_to, end)
    return bytes(kept)


def _payload_length(stream: BinaryIO, tag: int) -> int:
    wire_type = tag & 7
    if tag < 8 or wire_type not in (_VARINT, _DELIMITED, *_FIXED_BYTES):
        raise _unreadable("it is damaged, or in another format")
    if wire_type in _FIXED_BYTES:
        return _FIXED_BYTES[wire_type]
    number = _read_varint(stream)
    return number if wire_type == _DELIMITED else 0


def _note(offset: int, length: int) -> bytes:
    note = TensorProto()
    note.external_data.add(key=EMBEDDED_AT, value=str(offset))
    note.external_data.add(key="length", value=str(length))
    return note.SerializeToString()


def _read_varint(stream: BinaryIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        byte = stream.read(1)
        if not byte:
            raise _unreadable("it is truncated")
        number |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return number
    raise _unreadable("it is damaged, or in another format")


def _varint(number: int) -> bytes:
    groups = [number >> shift & 0x7F for shift in range(0, max(number.bit_length(), 1), 7)]
    return bytes([group | 0x80 for group in groups[:-1]] + groups[-1:])


def _unreadable(why: str) -> ModelError:
    return ModelError(f"this is not a readable ONNX model: {why}; download or export it again")
