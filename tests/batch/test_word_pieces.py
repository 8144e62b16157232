"""The native tokenizer gives exactly what the library gives."""

import json

import numpy as np
import pyarrow as pa
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from dataflow_rt.batch.encoders.tokens import Tokens, load_tokenizer
from dataflow_rt.batch.encoders.word_pieces import word_piece_tokenizer
from tests.batch import jobs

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
    *("\u302e", "\U0001d165", "\u094d", "[", "sep]", "≠", "\ufffd", "ab" * 50, "new york", "New  York"),
]
CASED = {"type": "BertNormalizer", "clean_text": False, "handle_chinese_chars": False, "lowercase": False}
VARIANTS = {
    "as published": {},
    "no special tokens": {"post_processor": None},
    "cased": {"normalizer": CASED},
    "without accents": {"normalizer": CASED | {"strip_accents": True}},
}


def minilm_with(changes):
    with open(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"), encoding="utf-8") as file:
        return json.dumps(json.load(file) | changes)


def share_done_alike(definition, texts, max_length):
    library, _ = load_tokenizer(definition, "", max_length, False)
    column = pa.array(["sliced off", *texts], pa.large_string())[1:]
    rows, actual = word_piece_tokenizer(library, max_length).encode(column)
    expected = Tokens.of(library.encode_batch_fast([texts[row] for row in rows]), max_length)
    np.testing.assert_equal(vars(actual), vars(expected))
    return len(rows) / max(1, len(texts))


def random_texts(count):
    rng = np.random.default_rng(0)
    return ["".join(PIECES[i] for i in rng.integers(0, len(PIECES), rng.integers(25))) for _ in range(count)]


@pytest.mark.parametrize("max_length", [3, 12, 10**12])
@pytest.mark.parametrize("variant", VARIANTS)
def test_awkward_texts(variant, max_length):
    assert 0.2 < share_done_alike(minilm_with(VARIANTS[variant]), random_texts(2000), max_length) < 1


@pytest.mark.parametrize("texts", [[], [""], ["", " "], ["!" * 999], ["한" * 30]])
def test_the_least_and_the_most_tokens(texts):
    assert share_done_alike(minilm_with({}), texts, 10**6) == bool(texts)


def test_characters_of_every_script():
    codes = np.random.default_rng(0).permutation([*range(0xD800), *range(0xE000, 0x20000, 3)])
    texts = [
        f"a{chr(first)}{chr(second)} {chr(first)}"
        for first, second in zip(codes[::2], codes[1::2], strict=False)
    ]
    assert share_done_alike(minilm_with({}), texts, 64) > 0.5


def test_added_words_and_a_vocabulary_with_gaps():
    model = json.loads(minilm_with({}))["model"]
    del model["vocab"]["[unused5]"]
    library = Tokenizer.from_str(minilm_with({"model": model}))
    library.add_tokens(["New York", "liev"])
    assert share_done_alike(library.to_str(), random_texts(2000), 12) > 0.1


@pytest.mark.parametrize(
    "changes",
    [
        {"pre_tokenizer": None},
        {"normalizer": {"type": "Replace", "pattern": {"String": "a b"}, "content": "c"}},
    ],
)
def test_other_kinds_are_left_to_the_library(changes):
    assert word_piece_tokenizer(Tokenizer.from_str(minilm_with(changes)), 12) is None


@pytest.mark.parametrize("damaged", [[], [b"caf\xe9"]])
def test_a_job_joins_native_rows_with_the_librarys_and_the_bad(tmp_path, out, damaged):
    (tmp_path / "tokenizer.json").write_text(definition := minilm_with({}))
    texts = random_texts(40)
    cells = pa.array([None, *damaged, *map(str.encode, texts)], pa.binary()).view(pa.string())
    echo = jobs.build(lambda b, ids: {"tokens": b.op("Neg", ids)}, ids=(np.int64, ("n", "length")))
    settings = {"text": "text", "prefix": "q: ", "tokenizer": tmp_path / "tokenizer.json"}
    columns = jobs.run(echo, jobs.save_table(tmp_path / "a.parquet", text=cells), out, **settings)
    library, _ = load_tokenizer(definition, "", 512, False)
    assert columns["tokens"][-40:] == [[-id_ for id_ in library.encode(f"q: {text}").ids] for text in texts]
    reasons = ["column 'text' is null", "column 'text' holds bytes that are not UTF-8"]
    assert columns["error"] == reasons[: 1 + len(damaged)] + [None] * 40
