"""Texts as token ids, with whatever else a transformer takes beside them."""

from __future__ import annotations

import hashlib
import os
from collections import defaultdict
from typing import Any

import numpy as np
import pyarrow as pa

from dataflow_rt.batch.arrow import plain
from dataflow_rt.batch.encoders.base import Encoder
from dataflow_rt.batch.extra import require
from dataflow_rt.batch.forward import SPARE_MASK
from dataflow_rt.batch.groups import Arrays, Encoded, Group, reason
from dataflow_rt.batch.header import Header
from dataflow_rt.batch.layout import Layout
from dataflow_rt.batch.recipe import Recipe
from dataflow_rt.batch.side_files import read_text
from dataflow_rt.errors import Error

DEFAULT_MAX_LENGTH = 512
# Enough rows for neighbours in length to be found, and few enough to overlap with the model's work.
_WINDOW = 4096
_PAD_TOKENS = ("[PAD]", "<pad>", "<|pad|>")
# An input's role, by a word in its name. The one with none of them takes the ids.
_ROLES = {"mask": "mask", "type": "types", "segment": "types", "position": "positions"}


class TextEncoder(Encoder):
    truncates = True

    def __init__(self, recipe: Recipe, layout: Layout, header: Header) -> None:
        require("tokenizers")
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
        self._tokenizer, pad = _load_tokenizer(
            definition, recipe.tokenizer, self._max_length, len(self.columns) > 1
        )
        self.fill = {ids: pad}

    def window(self) -> int:
        return _WINDOW

    def identity(self) -> dict[str, str]:
        return {"tokenizer": self._digest, "max_length": str(self._max_length)}

    def encode(self, rows: pa.RecordBatch) -> Encoded:
        encoded = Encoded()
        by_length = defaultdict(list)
        for row, tokens in self._tokenize(self._texts(rows, encoded), encoded).items():
            by_length[len(tokens)].append((row, tokens))
        for length, members in by_length.items():
            if length == 0:
                encoded.errors.update((row, "the text has no tokens") for row, _ in members)
                continue
            if length == self._max_length:
                encoded.truncated += [row for row, tokens in members if tokens.overflowing]
            arrays = self._arrays([tokens for _, tokens in members], length)
            encoded.groups.append(Group(np.array([row for row, _ in members]), arrays))
        return encoded

    def _texts(self, rows: pa.RecordBatch, encoded: Encoded) -> dict[int, Any]:
        columns = []
        for name in self.columns:
            cells = plain(rows[name]).to_pylist()
            for row in [row for row, cell in enumerate(cells) if type(cell) is not str]:
                cells[row] = _as_text(cells[row], row, name, encoded)
            columns.append(cells)
        if self._prefix:
            columns[0] = [self._prefix + text for text in columns[0]]
        texts = columns[0] if len(columns) == 1 else zip(*columns, strict=True)
        return {row: text for row, text in enumerate(texts) if row not in encoded.errors}

    def _tokenize(self, texts: dict[int, Any], encoded: Encoded) -> dict[int, Any]:
        # Every core has a lane already, so the library's own threads would only compete with them.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        try:
            return dict(zip(texts, self._tokenizer.encode_batch_fast(list(texts.values())), strict=True))
        except Exception as cause:  # The library raises nothing narrower.
            if len(texts) == 1:
                encoded.errors[next(iter(texts))] = f"the tokenizer raised {reason(cause)}"
                return {}
        return {row: x for row in texts for x in self._tokenize({row: texts[row]}, encoded).values()}

    def _arrays(self, tokens: list[Any], length: int) -> Arrays:
        arrays = {}
        for name, role in self._roles.items():
            shape = (len(tokens), self._fixed_length or length)
            arrays[name] = np.full(
                shape, self.fill.get(name, 0), np.int64 if role == "ids" else self._dtypes.get(name)
            )
            if role == "ids":
                arrays[name][:, :length] = [x.ids for x in tokens]
            elif role == "types":
                # Single texts all follow one template, so any of them has the types of the others.
                arrays[name][:, :length] = [x.type_ids for x in tokens[: None if self.columns[1:] else 1]]
            else:
                arrays[name][:, :length] = 1 if role == "mask" else np.arange(length)
        return arrays


def _as_text(cell: Any, row: int, column: str, encoded: Encoded) -> str:
    if cell is None:
        encoded.add_null(row, column)
    elif isinstance(cell, int | float):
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


def _load_tokenizer(definition: str, source: str, max_length: int, pairs: bool) -> tuple[Any, int]:
    """The tokenizer with our truncation and no padding, whatever its file says, and the id that pads."""
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_str(definition)
    except Exception as cause:
        raise Error(f"{source} is not a tokenizer.json: {cause}") from cause
    named = (id_ for token in _PAD_TOKENS if (id_ := tokenizer.token_to_id(token)) is not None)
    pad = tokenizer.padding["pad_id"] if tokenizer.padding else next(named, 0)
    special = tokenizer.num_special_tokens_to_add(pairs)
    if max_length <= special + pairs:
        raise Error(f"--max-length {max_length} leaves no room beside the tokenizer's {special} own tokens")
    tokenizer.no_padding()
    tokenizer.enable_truncation(max_length)
    return tokenizer, pad
