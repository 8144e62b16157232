"""The sizes and methods that suit this processor."""

from __future__ import annotations

from dataflow_rt.native.processor import CPU_NAME, IS_X86, has_feature

# Floats in a vector: AVX-512, AVX2, or NEON and SSE.
LANES = 16 if has_feature("avx512f") else 8 if has_feature("avx") else 4
# A register tile is TILE_ROWS by TILE_VECTORS: 24 of 32 registers, or 12 of the 16 that older x86 has.
TILE_ROWS = 6
TILE_VECTORS = 2 if IS_X86 and LANES < 16 else 4
PANEL = TILE_VECTORS * LANES

# Zen 5 adds on two pipes while it multiplies on two others, which kernels/paired.py makes use of.
HAS_SEPARATE_ADDERS = CPU_NAME == "znver5" and LANES == 16

# The cache that each core has to itself, as far as blocking relies on it.
CORE_CACHE_BYTES = 1 << 20 if LANES == 16 else 1 << 19


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


BYTE_LANES = 4 * LANES
# Arm's dot product of bytes wants both sides signed, where x86's wants one unsigned.
SIGNED_DOT = has_feature("dotprod")
HAS_VNNI = has_feature("avx512vnni" if LANES == 16 else "avxvnni")
# Without VNNI, x86 has a quicker product for weights this small, which `reduce_range` quantisation makes.
MOST_SMALL_WEIGHT = 64
FAVOURS_SMALL_WEIGHTS = not HAS_VNNI and has_feature({16: "avx512bw", 8: "avx2", 4: "ssse3"}[LANES])
