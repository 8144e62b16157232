"""Tokenises each distinct word once, for tokenizers that never look across a space.

Most words in a data set are repeats. Looking them up in Arrow is several times quicker than tokenising
them, and leaves the interpreter lock free, so that a few cores can feed a GPU.
"""

from __future__ import annotations

import json
import secrets
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dataflow_rt.batch.arrow import nest, numpy_values, string_array
from dataflow_rt.batch.encoders.tokens import Tokens, spans, starts_of

_DROP_SPACES = ("BertPreTokenizer", "Whitespace", "WhitespaceSplit")
_KEEP_SPACES = ("BertNormalizer", "Lowercase", "StripAccents", "NFC", "NFD", "NFKC", "NFKD")
# Arrow hashes the known words again for each lookup, so only the first met, and so the commonest, are kept.
_MOST_KNOWN_BYTES = 2 << 20


class _Lexicon(NamedTuple):
    """Words, with how many ids each has, and those ids one word after another."""

    words: pa.Array
    counts: np.ndarray
    ids: np.ndarray


@dataclass
class WordTokenizer:
    """`template` is the encoding of a text of one token, which stands at `place` among the special ones.

    `separator` is a token of our own. It is random, so that no text holds it.
    """

    tokenizer: Any
    separator: str
    template: Tokens
    place: int
    max_length: int
    known: _Lexicon

    def encode(self, texts: pa.LargeStringArray, prefix: str) -> Tokens:
        import pyarrow.compute as pc

        split = pc.split_pattern(pc.binary_replace_slice(texts, 0, 0, prefix) if prefix else texts, " ")
        lexicon, entries = self._look_up(split.flatten())
        counts = lexicon.counts[entries]
        ids = lexicon.ids[spans(starts_of(lexicon.counts)[entries], counts)]
        bounds = np.append(0, counts.cumsum())[numpy_values(split.offsets)]
        return self._framed(ids, bounds[:-1], np.diff(bounds))

    def _look_up(self, words: pa.Array) -> tuple[_Lexicon, np.ndarray]:
        """A lexicon with all of the words, and where each is in it."""
        import pyarrow.compute as pc

        known = self.known
        found = pc.index_in(words, known.words)
        entries = numpy_values(found).astype(np.intp)
        if not found.null_count:
            return known, entries
        is_new = found.is_null()
        new = words.filter(is_new).dictionary_encode()
        entries[numpy_values(is_new)] = numpy_values(new.indices) + len(known.words)
        counts, ids = self._tokenize(new.dictionary)
        lexicon = _Lexicon(
            pa.concat_arrays([known.words, new.dictionary]),
            np.append(known.counts, counts),
            np.append(known.ids, ids),
        )
        # Lanes may overwrite each other's words here, which only costs tokenising them again.
        if self.known.words.nbytes < lexicon.words.nbytes <= _MOST_KNOWN_BYTES:
            self.known = lexicon
        return lexicon, entries

    def _tokenize(self, words: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        """How many ids each word has, and those ids. As one text, the words cost one Python object."""
        import pyarrow.compute as pc

        between = string_array([f" {self.separator} "]).cast(words.type)
        text = pc.binary_join(nest(words, (1, len(words))), between)[0].as_py()
        (encoding,) = self.tokenizer.encode_batch_fast([text], add_special_tokens=False)
        ids = np.array(encoding.ids, np.int64)
        is_between = ids == self.tokenizer.token_to_id(self.separator)
        return np.diff(np.flatnonzero(is_between), prepend=-1, append=len(ids)) - 1, ids[~is_between]

    def _framed(self, ids: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> Tokens:
        """Each text cut to length, between the special tokens."""
        template, specials = self.template, len(self.template.ids) - 1
        kept = np.minimum(lengths, self.max_length - specials)
        repeats = np.ones((len(kept), specials + 1), np.intp)
        repeats[:, self.place] = kept
        framed, types = (
            np.tile(x, len(kept)).repeat(repeats.ravel()) for x in (template.ids, template.types)
        )
        framed[spans(starts_of(kept + specials) + self.place, kept)] = ids[spans(starts, kept)]
        return Tokens(framed, types, kept + specials, kept < lengths)


def word_tokenizer(definition: str, max_length: int) -> WordTokenizer | None:
    """None unless a text's tokens are sure to be those of its words."""
    from tokenizers import Tokenizer

    parts = json.loads(definition)
    normalizer = parts.get("normalizer") or {"normalizers": []}
    added = [token["content"] for token in parts.get("added_tokens", ())]
    if not (
        (parts.get("pre_tokenizer") or {}).get("type") in _DROP_SPACES
        and all(step.get("type") in _KEEP_SPACES for step in normalizer.get("normalizers", [normalizer]))
        and all("!" <= char <= "~" for char in "".join(added))
    ):
        return None
    tokenizer = Tokenizer.from_str(definition)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    # An added token is one token whatever the model knows.
    probe = tokenizer.encode(added[0]) if added else None
    if probe is None or probe.special_tokens_mask.count(0) != 1:
        return None
    tokenizer.add_special_tokens([separator := f"[{secrets.token_urlsafe(9)}]"])
    # A new token's id is the number of tokens, which a vocabulary with gaps has given to a word already.
    if tokenizer.model.id_to_token(tokenizer.token_to_id(separator)) is not None:
        return None
    nothing = np.empty(0, np.int64)
    known = _Lexicon(string_array([]).cast(pa.large_string()), nothing, nothing)
    template = Tokens.of([probe], max_length)
    return WordTokenizer(
        tokenizer, separator, template, probe.special_tokens_mask.index(0), max_length, known
    )
