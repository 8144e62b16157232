"""Texts as token ids, with whatever else a transformer takes beside them."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from dataflow_rt.batch.arrow import flat_array, is_text, numpy_values, plain
from dataflow_rt.batch.encoders.base import Encoder
from dataflow_rt.batch.encoders.tokens import Tokens, load_tokenizer, spans
from dataflow_rt.batch.encoders.word_pieces import word_piece_tokenizer
from dataflow_rt.batch.forward import SPARE_MASK
from dataflow_rt.batch.groups import Encoded, Group, reason
from dataflow_rt.batch.header import Header
from dataflow_rt.batch.layout import Layout
from dataflow_rt.batch.recipe import Recipe
from dataflow_rt.batch.side_files import read_text
from dataflow_rt.errors import Error
from dataflow_rt.extras import require

DEFAULT_MAX_LENGTH = 512
# Enough rows for neighbours in length to be found, and few enough to overlap with the model's work.
_WINDOW, _QUICK_WINDOW = 4096, 16384
# An input's role, by a word in its name. The one with none of them takes the ids.
_ROLES = {"mask": "mask", "type": "types", "segment": "types", "position": "positions"}


class TextEncoder(Encoder):
    truncates = True

    def __init__(self, recipe: Recipe, layout: Layout, header: Header) -> None:
        require("--text", "tokenizers")
        if recipe.tokenizer is None:
            raise Error("--text needs the model's tokenizer.json: name it with --tokenizer")
        self.columns = tuple(
            header.find(name) for name in (recipe.text, recipe.text_pair) if name is not None
        )
        self._prefix = recipe.prefix or ""
        self._roles = _find_roles(layout)
        ids = next(name for name, role in self._roles.items() if role == "ids")
        self._fixed_length = (layout.inputs[ids].sizes or (None,))[0]
        self._max_length = recipe.max_length or self._fixed_length or DEFAULT_MAX_LENGTH
        if self._fixed_length and self._max_length > self._fixed_length:
            raise Error(
                f"--max-length is {self._max_length}, and the model takes {self._fixed_length} tokens"
            )
        self._dtypes = {name: slot.dtype for name, slot in layout.inputs.items()}
        definition = read_text(recipe.tokenizer, "tokenizer")
        self._digest = hashlib.sha256(definition.encode()).hexdigest()
        pairs = len(self.columns) > 1
        self._tokenizer, pad = load_tokenizer(definition, recipe.tokenizer, self._max_length, pairs)
        self._pieces = None if pairs else word_piece_tokenizer(self._tokenizer, self._max_length)
        self.is_quick = self._pieces is not None
        self.fill = {ids: pad}

    def window(self) -> int:
        return _QUICK_WINDOW if self.is_quick else _WINDOW

    def identity(self) -> dict[str, str]:
        return {"tokenizer": self._digest, "max_length": str(self._max_length)}

    def encode(self, rows: pa.RecordBatch) -> Encoded:
        # Every core has a lane already, so the library's own threads would only compete with them.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        encoded = Encoded()
        places, tokens = self._tokenize_natively(plain(rows[self.columns[0]]))
        if len(left := np.delete(np.arange(len(rows)), places)):
            encodings = self._tokenize(self._texts(rows, left, encoded), encoded)
            places = np.append(places, np.fromiter(encodings, np.intp))
            tokens = tokens.followed_by(Tokens.of(list(encodings.values()), self._max_length))
        encoded.truncated += places[tokens.truncated].tolist()
        encoded.errors.update(dict.fromkeys(places[tokens.lengths == 0].tolist(), "the text has no tokens"))
        order = np.argsort(tokens.lengths, kind="stable")[np.count_nonzero(tokens.lengths == 0) :]
        encoded.groups += self._groups(places[order], tokens.taken(order))
        return encoded

    def _tokenize_natively(self, texts: pa.Array) -> tuple[np.ndarray, Tokens]:
        """Some of the rows, and their tokens. The library gets the others."""
        if self._pieces is None or not is_text(texts.type) or not _is_utf8(texts):
            return np.empty(0, np.intp), Tokens.of([], self._max_length)
        import pyarrow.compute as pc

        given = texts.cast(pa.large_string()).drop_null()
        given = pc.binary_replace_slice(given, 0, 0, self._prefix) if self._prefix else given
        done, tokens = self._pieces.encode(given)
        return np.flatnonzero(numpy_values(texts.is_valid()))[done], tokens

    def _texts(self, rows: pa.RecordBatch, wanted: np.ndarray, encoded: Encoded) -> dict[int, Any]:
        columns, places = [], wanted.tolist()
        for name in self.columns:
            column = plain(rows[name])
            # A file may call a column text, and hold other bytes in it.
            cells = (column.cast(pa.large_binary()) if is_text(column.type) else column).take(
                flat_array(wanted)
            )
            columns.append(
                [_as_text(x, row, name, encoded) for row, x in zip(places, cells.to_pylist(), strict=True)]
            )
        if self._prefix:
            columns[0] = [self._prefix + text for text in columns[0]]
        texts = columns[0] if len(columns) == 1 else zip(*columns, strict=True)
        return {row: text for row, text in zip(places, texts, strict=True) if row not in encoded.errors}

    def _tokenize(self, texts: dict[int, Any], encoded: Encoded) -> dict[int, Any]:
        try:
            return dict(zip(texts, self._tokenizer.encode_batch_fast(list(texts.values())), strict=True))
        except Exception as cause:  # The library raises nothing narrower.
            if len(texts) == 1:
                encoded.errors[next(iter(texts))] = f"the tokenizer raised {reason(cause)}"
                return {}
        return {row: x for row in texts for x in self._tokenize({row: texts[row]}, encoded).values()}

    def _groups(self, rows: np.ndarray, tokens: Tokens) -> Iterator[Group]:
        """For texts in order of length. There are hundreds of groups, so they are views of shared arrays."""
        mask = np.ones_like(tokens.ids)
        if self._fixed_length:
            tokens, mask = tokens.padded(self._fixed_length, *self.fill.values())
        values = {"ids": tokens.ids, "types": tokens.types, "mask": mask}
        if "positions" in self._roles.values():
            values["positions"] = spans(0 * tokens.lengths, tokens.lengths) * mask
        flat = {
            name: values[role] if role == "ids" else values[role].astype(self._dtypes.get(name), copy=False)
            for name, role in self._roles.items()
        }
        start = first = 0
        for length, count in zip(*(x.tolist() for x in np.unique_counts(tokens.lengths)), strict=True):
            arrays = {
                name: x[start : start + count * length].reshape(count, length) for name, x in flat.items()
            }
            yield Group(rows[first : first + count], arrays)
            start, first = start + count * length, first + count


def _is_utf8(texts: pa.Array) -> bool:
    try:
        texts.validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def _as_text(cell: Any, row: int, column: str, encoded: Encoded) -> str:
    if cell is None:
        encoded.add_null(row, column)
    elif isinstance(cell, str | int | float):
        return str(cell)
    elif isinstance(cell, bytes):
        try:
            return cell.decode()
        except UnicodeDecodeError:
            encoded.errors[row] = f"column {column!r} holds bytes that are not UTF-8"
    else:
        encoded.errors[row] = f"column {column!r} holds a {type(cell).__name__}, not text"
    return ""


def _find_roles(layout: Layout) -> dict[str, str]:
    roles = {
        name: next((role for word, role in _ROLES.items() if word in name.lower()), "ids")
        for name in layout.inputs
    }
    takers = [layout.inputs[name] for name, role in roles.items() if role == "ids"]
    sequences = all(slot.sizes is None or len(slot.sizes) == 1 for slot in layout.inputs.values())
    if len(takers) != 1 or not sequences or (takers[0].dtype and takers[0].dtype.kind not in "iu"):
        raise Error(
            f"--text needs a model that takes token ids, and perhaps a mask, token types and positions; "
            f"{layout.describe_inputs()}. For other models use --input or --preprocess"
        )
    if "mask" not in roles.values() and takers[0].sizes and takers[0].sizes[0]:
        roles[SPARE_MASK] = "mask"
    return roles
