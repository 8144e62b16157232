"""The tokens of many texts in flat arrays, and the tokenizer that makes them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from dataflow_rt.errors import Error

_PAD_TOKENS = ("[PAD]", "<pad>", "<|pad|>")


@dataclass(frozen=True)
class Tokens:
    """`ids` and `types` hold one text after another. The others have an entry for each text."""

    ids: np.ndarray
    types: np.ndarray
    lengths: np.ndarray
    truncated: np.ndarray

    @staticmethod
    def of(encodings: Sequence[Any], max_length: int) -> Tokens:
        return Tokens(
            np.fromiter(chain.from_iterable(x.ids for x in encodings), np.int64),
            np.fromiter(chain.from_iterable(x.type_ids for x in encodings), np.int64),
            np.fromiter(map(len, encodings), np.intp),
            np.array([len(x) == max_length and bool(x.overflowing) for x in encodings], np.bool_),
        )

    def followed_by(self, others: Tokens) -> Tokens:
        return Tokens(*map(np.append, vars(self).values(), vars(others).values()))

    def taken(self, order: np.ndarray) -> Tokens:
        places = spans(starts_of(self.lengths)[order], self.lengths[order])
        return Tokens(self.ids[places], self.types[places], self.lengths[order], self.truncated[order])

    def padded(self, length: int, pad: int) -> tuple[Tokens, np.ndarray]:
        """Each text at one length, and a flag for each token that is its own."""
        is_own = (np.arange(length) < self.lengths[:, None]).ravel()
        ids, types = np.full(is_own.shape, pad), np.zeros(is_own.shape, np.int64)
        ids[is_own], types[is_own] = self.ids, self.types
        return Tokens(ids, types, np.full_like(self.lengths, length), self.truncated), is_own


def starts_of(lengths: np.ndarray) -> np.ndarray:
    return lengths.cumsum() - lengths


def spans(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The indices in several ranges, one range after another.

    >>> spans(np.array([7, 2]), np.array([2, 3])).tolist()
    [7, 8, 2, 3, 4]
    """
    return np.repeat(starts - starts_of(lengths), lengths) + np.arange(lengths.sum())


def load_tokenizer(definition: str, source: str, max_length: int, pairs: bool) -> tuple[Any, int]:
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
