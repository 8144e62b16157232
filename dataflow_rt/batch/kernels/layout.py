"""What the routines and their callers agree on."""

from __future__ import annotations

# Images are resized in runs of this many pixels, by weights with this many bits after the point.
RUN = 16
WEIGHT_BITS = 22

# A character is spelt as symbols: code points, and these.
SYMBOL_BITS = 21
BREAK = (1 << SYMBOL_BITS) - 1  # Between words.
DECLINED = BREAK - 1  # The text is left to the tokenizer library.

# A trie's node is its slot in a hash table of edges. Its roots are the first slots, for pieces that start a
# word, pieces that continue one, and runs of symbols that leave a text to the library.
STARTS, CONTINUES, DECLINES, ROOTS = range(4)
NOTHING = -1
