"""Tokenising word by word gives exactly what the library gives for whole texts."""

import json

import numpy as np
import pyarrow as pa
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from dataflow_rt.batch.encoders import words
from dataflow_rt.batch.encoders.tokens import Tokens, load_tokenizer

PIECES = [
    *(
        "the",
        "Unbelievable",
        "naïve",
        "ΟΔΟΣ",
        "İ",
        "中文",
        "한국어",
        "🙂",
        "x" * 150,
        "don't",
        "[SEP]",
        "[MASK]",
    ),
    *(" ", " ", " ", "  ", "\n", "\t", "\x0b", "\x00", "\xa0", "\u0301", "\u00b4", "\u200b", ",", "##"),
]
VARIANTS = {
    "as published": {},
    "no special tokens": {"post_processor": None},
    "no normaliser": {"normalizer": None, "pre_tokenizer": {"type": "WhitespaceSplit"}},
    "several normalisers": {
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "NFKC"}, {"type": "Lowercase"}]},
        "pre_tokenizer": {"type": "Whitespace"},
    },
}


def minilm_with(changes):
    with open(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"), encoding="utf-8") as file:
        return json.dumps(json.load(file) | changes)


@pytest.mark.parametrize("variant", VARIANTS)
def test_words_give_the_librarys_tokens(variant, monkeypatch):
    monkeypatch.setattr(words, "_MOST_KNOWN_BYTES", 20_000)
    definition, rng = minilm_with(VARIANTS[variant]), np.random.default_rng(0)
    by_word, (library, _) = words.word_tokenizer(definition, 12), load_tokenizer(definition, "", 12, False)
    for count, prefix in (0, ""), (1, ""), (300, ""), (300, "query: "), (900, "é"), (300, ""):
        texts = [
            "".join(PIECES[i] for i in rng.integers(0, len(PIECES), rng.integers(25))) for _ in range(count)
        ]
        actual = by_word.encode(pa.array(["sliced off", *texts], pa.large_string())[1:], prefix)
        expected = Tokens.of(library.encode_batch_fast([prefix + text for text in texts]), 12)
        np.testing.assert_equal(vars(actual), vars(expected))
    assert 0 < expected.truncated.mean() < 1
    assert 0 < by_word.known.words.nbytes <= 20_000


def test_a_tokenizer_that_looks_across_spaces_is_left_to_the_library():
    phrases = Tokenizer.from_str(minilm_with({}))
    phrases.add_tokens(["new york"])
    assert words.word_tokenizer(phrases.to_str(), 12) is None
    assert words.word_tokenizer(minilm_with({"pre_tokenizer": None}), 12) is None
    replace = {"type": "Replace", "pattern": {"String": "a b"}, "content": "c"}
    assert words.word_tokenizer(minilm_with({"normalizer": replace}), 12) is None


def test_a_vocabulary_with_gaps_is_left_to_the_library():
    """The library would give our separator the id of this vocabulary's last word."""
    model = json.loads(minilm_with({}))["model"]
    del model["vocab"]["[unused5]"]
    assert words.word_tokenizer(minilm_with({"model": model}), 12) is None
