"""Text operators. Strings are object arrays of `str`, on the host."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import chain, pairwise
from typing import Any

import numpy as np

from dataflow_rt.extras import require
from dataflow_rt.ir.dims import Shape, unknown
from dataflow_rt.ir.types import Array, TensorType
from dataflow_rt.ops.lookup import positions_in
from dataflow_rt.ops.registry import Namespace, operator
from dataflow_rt.ops.rules import any_axis, broadcast_shape, same_shape

_CASE_CHANGES = {"NONE": str, "LOWER": str.lower, "UPPER": str.upper}


def _map(function: Any, strings: Array, dtype: type = object) -> Array:
    return np.asarray(np.frompyfunc(function, 1, 1)(strings), dtype)


@operator("StringConcat", shape=broadcast_shape, rows=any_axis)
def string_concat(xp: Namespace, x: Array, y: Array) -> Array:
    return np.asarray(np.add(x, y), object)


@lru_cache(maxsize=256)
def _compiled(pattern: str) -> Any:
    """The standard names RE2. Python's own engine reads some patterns differently, and can take for ever."""
    require("RegexFullMatch", "re2")
    import re2

    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(pattern, options)
    except re2.error as cause:
        raise ValueError(f"{pattern!r} is not a valid RE2 pattern: {cause}") from cause


def _match_dtype(_: TensorType, *, pattern: str) -> type:
    _compiled(pattern)  # A bad pattern is refused at load.
    return np.bool_


@operator("RegexFullMatch", shape=same_shape, dtype=_match_dtype, rows=any_axis)
def regex_full_match(xp: Namespace, x: Array, *, pattern: str = "") -> Array:
    return _map(_compiled(pattern).fullmatch, x, bool)


@operator("StringSplit", shape=lambda x: [(*x.shape, unknown()), x.shape], dtype=lambda _: [object, np.int64])
def string_split(xp: Namespace, x: Array, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Array, Array]:
    pieces = _map(lambda text: text.split(delimiter or None, maxsplit), x.ravel())
    counts = _map(len, pieces, np.int64)
    table = np.full((x.size, counts.max(initial=0)), "", object)
    table[np.arange(table.shape[1]) < counts[:, None]] = np.fromiter(chain.from_iterable(pieces), object)
    return table.reshape(*x.shape, table.shape[1]), counts.reshape(x.shape)


@operator("StringNormalizer", shape=lambda x: (*x.shape[:-1], unknown()))
def string_normalizer(
    xp: Namespace,
    x: Array,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> Array:
    """Case follows Unicode's own tables in every locale."""
    if x.ndim == 0 or x.shape[:-1] not in ((), (1,)):
        raise ValueError(f"its input must have shape [C] or [1, C], and has {list(x.shape)}")
    if case_change_action not in _CASE_CHANGES:
        raise ValueError(f"case_change_action must be one of {list(_CASE_CHANGES)}")
    fold = str if is_case_sensitive else str.lower
    words = x.ravel()
    kept = words[positions_in(_map(fold, np.array(stopwords, object)), _map(fold, words)) < 0]
    result = _map(_CASE_CHANGES[case_change_action], kept) if kept.size else np.array([""], object)
    return result.reshape(*x.shape[:-1], -1)


def _vector_shape(x: TensorType | Array, *, ngram_indexes: Sequence[int]) -> Shape:
    if len(x.shape) not in (1, 2) or min(ngram_indexes) < 0:
        raise ValueError("its input must have rank 1 or 2, and ngram_indexes must be at least 0")
    return (*x.shape[:-1], max(ngram_indexes) + 1)


@operator("TfIdfVectorizer", shape=_vector_shape, dtype=lambda _: np.float32)
def tf_idf_vectorizer(
    xp: Namespace,
    x: Array,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Array:
    if mode not in ("TF", "IDF", "TFIDF"):
        raise ValueError(f"mode must be TF, IDF or TFIDF, and is {mode!r}")
    shape: Any = _vector_shape(x, ngram_indexes=ngram_indexes)
    pool = np.array(pool_strings, object) if pool_strings else np.array(pool_int64s, np.int64)
    tokens, pool = positions_in(pool, np.atleast_2d(x)), positions_in(pool, pool)
    counts = np.zeros((len(tokens), shape[-1]), np.float32)
    columns, first = np.array(ngram_indexes), 0
    for length, (start, end) in enumerate(pairwise([*ngram_counts, len(pool)]), 1):
        grams = pool[start:end].reshape(-1, length)
        if min_gram_length <= length <= max_gram_length:
            for stride in range(1, min(max_skip_count + 1, x.shape[-1]) + 1 if length > 1 else 2):
                rows, found = _find_grams(tokens, grams, stride)
                np.add.at(counts, (rows, columns[first + found]), 1)
        first += len(grams)
    if mode == "IDF":
        counts = np.minimum(counts, 1)
    if mode != "TF" and weights:
        factors = np.ones(shape[-1], np.float32)
        factors[columns] = weights
        counts *= factors
    return counts.reshape(shape)


def _find_grams(tokens: Array, grams: Array, stride: int) -> tuple[Array, Array]:
    """For each place where a row of `grams` occurs in `tokens`: the row of tokens, and which gram."""
    span = (grams.shape[1] - 1) * stride + 1
    if span > tokens.shape[1]:
        return np.empty(0, np.intp), np.empty(0, np.intp)
    windows = np.lib.stride_tricks.sliding_window_view(tokens, span, axis=1)[..., ::stride]
    whole_gram = f"V{grams.shape[1] * grams.itemsize}"
    found = positions_in(grams.view(whole_gram)[:, 0], np.ascontiguousarray(windows).view(whole_gram)[..., 0])
    return np.nonzero(found >= 0)[0], found[found >= 0]
