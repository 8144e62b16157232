"""Cuts texts into the longest pieces that a vocabulary has, which a trie finds.

`edges` is the trie's hash table, with a power of two of slots. `values` has the id of the piece that ends at
each node. `ends` says where each string ends in the array before it.
"""

from __future__ import annotations

from dataflow_rt.batch.kernels.layout import (
    BREAK,
    CONTINUES,
    DECLINED,
    DECLINES,
    NOTHING,
    STARTS,
    SYMBOL_BITS,
)
from dataflow_rt.native import pointers  # noqa: F401  It gives pointers their `+`.
from dataflow_rt.native.compiler import Int32s, Ints, inline, routine

_SCATTER = 0x5851F42D4C957F2D


@inline
def _slot(edges: Ints, slots: int, edge: int) -> int:
    """Where the edge is, or would go."""
    slot = edge * _SCATTER >> 32 & slots - 1
    while edges[slot] != edge and edges[slot] != NOTHING:
        slot = slot + 1 & slots - 1
    return slot


@routine
def add(
    edges: Ints, values: Int32s, slots: int, root: int, symbols: Int32s, ends: Ints, ids: Ints, count: int
) -> None:
    for piece in range(count):
        node = root
        for at in range(ends[piece - 1] if piece else 0, ends[piece]):
            edge = node << SYMBOL_BITS | symbols[at]
            node = _slot(edges, slots, edge)
            edges[node] = edge
        values[node] = ids[piece]


@inline
def _longest(
    edges: Ints, values: Int32s, slots: int, node: int, symbols: Int32s, start: int, end: int
) -> tuple[int, int]:
    """The id of the longest piece at the start, and where that ends."""
    found, after = NOTHING, start
    for at in range(start, end):
        node = _slot(edges, slots, node << SYMBOL_BITS | symbols[at])
        if edges[node] == NOTHING:
            break
        if values[node] != NOTHING:
            found, after = values[node], at + 1
    return found, after


@inline
def _spell(codes: Int32s, count: int, alphabet: Int32s, spellings: Int32s, symbols: Int32s) -> int:
    """How many symbols there are. `alphabet` locates each code's spelling, which follows its length."""
    length = 0
    for at in range(count):
        spelling = spellings + alphabet[codes[at]]
        for index in range(spelling[0]):
            symbols[length] = spelling[1 + index]
            length += 1
    return length


@inline
def _is_declined(edges: Ints, values: Int32s, slots: int, symbols: Int32s, length: int) -> bool:
    for at in range(length):
        if symbols[at] == DECLINED or _longest(edges, values, slots, DECLINES, symbols, at, length)[1] > at:
            return True
    return False


@inline
def _cut_word(edges: Ints, values: Int32s, slots: int, word: Int32s, length: int, ids: Ints) -> int:
    """How many pieces it has, or 0 if some of it is in none."""
    at = count = 0
    while at < length:
        ids[count], at = _longest(edges, values, slots, CONTINUES if at else STARTS, word, at, length)
        if ids[count] == NOTHING:
            return 0
        count += 1
    return count


@routine
def tokenize(
    edges: Ints,
    values: Int32s,
    slots: int,
    codes: Int32s,
    ends: Ints,
    texts: int,
    alphabet: Int32s,
    spellings: Int32s,
    symbols: Int32s,
    unknown: int,
    longest_word: int,
    most: int,
    before: int,
    after: int,
    ids: Ints,
    counts: Ints,
) -> None:
    """Writes up to `most` ids of each text, with room left `before` and `after` them.

    A count is above `most` for a text that was cut short, and is NOTHING for one that is declined.
    """
    for text in range(texts):
        first = ends[text - 1] if text else 0
        length = _spell(codes + first, ends[text] - first, alphabet, spellings, symbols)
        if _is_declined(edges, values, slots, symbols, length):
            counts[text] = NOTHING
            continue
        ids += before
        start = count = 0
        while start < length and count <= most:
            end = start
            while end < length and symbols[end] != BREAK:
                end += 1
            if end > start:
                letters = end - start if end - start <= longest_word else 0
                pieces = _cut_word(edges, values, slots, symbols + start, letters, ids + count)
                if not pieces:
                    ids[count], pieces = unknown, 1
                count += pieces
            start = end + 1
        counts[text] = count
        ids += min(count, most) + after
