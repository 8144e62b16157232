"""BERT's kind of tokenizer as machine code, since the library's is too slow to feed a GPU.

That kind normalises and splits one character at a time. So the library is asked once how each character
is spelt, and stays the authority on all but the search for pieces. It also gets the few texts in which a
character's neighbours matter.
"""

from __future__ import annotations

import unicodedata
from collections.abc import Collection
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from dataflow_rt.batch.arrow import numpy_values
from dataflow_rt.batch.encoders.tokens import Tokens, starts_of
from dataflow_rt.batch.kernels import run_routine
from dataflow_rt.batch.kernels.layout import BREAK, CONTINUES, DECLINED, DECLINES, NOTHING, ROOTS, STARTS

_ASCII = 128


def word_piece_tokenizer(library: Any, max_length: int) -> WordPieceTokenizer | None:
    """None unless the library's tokenizer is of this kind."""
    from tokenizers import models, normalizers, pre_tokenizers

    if not (
        isinstance(library.model, models.WordPiece)
        and isinstance(library.normalizer, normalizers.BertNormalizer)
        and isinstance(library.pre_tokenizer, pre_tokenizers.BertPreTokenizer)
        and library.model.token_to_id(library.model.unk_token) is not None
    ):
        return None
    example = library.encode("a")
    if example.special_tokens_mask.count(0) != 1 or any(example.type_ids):
        return None
    added = [token.content for token in library.get_added_tokens_decoder().values()]
    if not all(map(library.normalizer.normalize_str, added)):
        return None
    return WordPieceTokenizer(library, example, added, max_length)


class WordPieceTokenizer:
    def __init__(self, library: Any, example: Any, added: list[str], max_length: int) -> None:
        """`example` is the encoding of a text of one token."""
        self._library = library
        self._spellings: dict[int, list[int]] = {}
        place = example.special_tokens_mask.index(0)
        self._before, self._after = example.ids[:place], example.ids[place + 1 :]
        self._most = max_length - len(example) + 1

        starts = library.get_vocab(with_added_tokens=False)
        mark = library.model.continuing_subword_prefix
        continues = {piece[len(mark) :]: id_ for piece, id_ in starts.items() if piece.startswith(mark)}
        declines = [[symbol for char in token for symbol in self._spelling(ord(char))] for token in added]
        most_nodes = ROOTS + sum(map(len, chain(starts, continues, declines)))
        slots = 1 << (most_nodes * 5 // 4).bit_length()
        self._trie = (np.full(slots, NOTHING, np.int64), np.full(slots, NOTHING, np.int32), slots)
        self._trie[0][:ROOTS] = NOTHING - 1  # Taken, and by no edge.
        self._add(STARTS, _codes("".join(starts)), starts, starts.values())
        self._add(CONTINUES, _codes("".join(continues)), continues, continues.values())
        self._add(DECLINES, np.fromiter(chain(*declines), np.int32), declines, range(len(declines)))

    def encode(self, texts: pa.LargeStringArray) -> tuple[np.ndarray, Tokens]:
        """The rows that it could do, and their tokens. The texts are valid UTF-8, and none is null."""
        import pyarrow.compute as pc

        _, offsets, data = texts.buffers()
        start, end = np.frombuffer(offsets, np.int64)[[texts.offset, texts.offset + len(texts)]]
        codes, sizes = _codes(str(data[start:end], "utf-8")), numpy_values(pc.utf8_length(texts))
        alphabet, spellings, longest = self._alphabet(codes)
        model, specials = self._library.model, len(self._before) + len(self._after)
        symbols = np.empty(sizes.max(initial=0) * longest, np.int32)
        most = min(self._most, len(symbols))
        # The last text's last word may run past its share.
        ids = np.empty((np.minimum(sizes * longest, most) + specials).sum() + len(symbols), np.int64)
        counts = np.empty(len(texts), np.int64)
        run_routine(
            "word_pieces.tokenize",
            *(*self._trie, codes, sizes.cumsum(), len(texts), alphabet, spellings, symbols),
            *(model.token_to_id(model.unk_token), model.max_input_chars_per_word, most),
            *(len(self._before), len(self._after), ids, counts),
        )
        rows = np.flatnonzero(counts != NOTHING)
        lengths = np.minimum(counts[rows], most) + specials
        starts = starts_of(lengths)[:, None]
        ids[starts + np.arange(len(self._before))] = self._before
        ids[starts + lengths[:, None] + np.arange(-len(self._after), 0)] = self._after
        return rows, Tokens(
            ids[: lengths.sum()], np.zeros(lengths.sum(), np.int64), lengths, counts[rows] > most
        )

    def _add(self, root: int, symbols: np.ndarray, pieces: Collection[Any], ids: Collection[int]) -> None:
        ends = np.fromiter(map(len, pieces), np.int64).cumsum()
        run_routine(
            "word_pieces.add", *self._trie, root, symbols, ends, np.fromiter(ids, np.int64), len(ends)
        )

    def _alphabet(self, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
        """The kernel's two tables for these characters, and the length of the longest spelling."""
        distinct = [*range(_ASCII), *np.unique(codes[codes >= _ASCII]).tolist()]
        entries = [[len(spelling), *spelling] for spelling in map(self._spelling, distinct)]
        sizes = np.fromiter(map(len, entries), np.int64)
        alphabet = np.empty(distinct[-1] + 1, np.int32)
        alphabet[distinct] = starts_of(sizes)
        return alphabet, np.fromiter(chain(*entries), np.int32), int(sizes.max()) - 1

    def _spelling(self, code: int) -> list[int]:
        if code not in self._spellings:
            normal = self._library.normalizer.normalize_str(chr(code))
            self._spellings[code] = [symbol for char in normal for symbol in self._symbols(char)]
        return self._spellings[code]

    def _symbols(self, char: str) -> list[int]:
        """For a character that has been normalised."""
        normalizer = self._library.normalizer
        decomposes = normalizer.lowercase if normalizer.strip_accents is None else normalizer.strip_accents
        # Decomposing sorts neighbouring marks. The library may know of some that Python does not.
        if decomposes and (unicodedata.combining(char) or unicodedata.category(char) == "Cn"):
            return [DECLINED]
        words = self._library.pre_tokenizer.pre_tokenize_str(f"a{char}a")
        return {1: [ord(char)], 2: [BREAK], 3: [BREAK, ord(char), BREAK]}[len(words)]


def _codes(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), np.int32)
