"""The tables that Python writes and native code reads. Every field is a 64-bit integer."""

from __future__ import annotations

from enum import IntEnum

from dataflow_rt.backends.cpu.host import LANES, TILE_ROWS, TILE_VECTORS

# A script has a record for each launch: a header, then a (base, value) pair for each argument. The
# argument is its value plus the address of that base, which is a tensor of the call, or 0 for base 0.
KERNEL, ITEMS, SCRATCH_STRIDE, ARGUMENT_COUNT, HEADER = range(5)
MOST_ARGUMENTS = 40

# A call's state has counters a cache line apart: the items finished, then each lane's last claim. The
# addresses of its bases follow.
LINE = 16

# A helper's mailbox has its state, and then the arguments of `script.run`.
MAIL = 1


class Helper(IntEnum):
    """Only a caller moves a helper from LINGERING to CALLED. The other moves are the helper's own."""

    AWAY = 0
    LINGERING = 1
    CALLED = 2


# A window table gives a sliding window's offsets, by lines (all spatial axes but the last) and columns.
LINES, LINE_TAPS, COLUMNS, COLUMN_TAPS, IMAGE_STRIDE, WINDOW_HEADER = range(6)
PADDING = -(1 << 61)

# Longer sums are cut, so that the blocks of both sides of a product stay in the core's own cache.
MOST_DEPTH = 640

# The paired product's panels, a third of its longest block, and the room for one prepared row of a block.
PAIRED_PANEL = 3 * LANES
MOST_THIRD = 192
PAIRED_PITCH = 3 * MOST_THIRD + LANES


def paired_blocks(depth: int) -> tuple[int, int]:
    """How many equal blocks the paired product cuts a sum into, and a third of one."""
    blocks = (depth + 3 * MOST_THIRD - 1) // (3 * MOST_THIRD)
    return blocks, (depth + 3 * blocks - 1) // (3 * blocks)


# Depthwise convolution makes this many adjacent pixels at once, from inputs that it loads once.
RUN_PIXELS = 8
# The runs in an item. It is the pitch of their table, whose offsets then need no registers.
MOST_RUNS = 24


def run_positions(taps: int, stride: int, dilation: int) -> list[int]:
    """The pixels along a line that a run reads, from its first."""
    return sorted({pixel * stride + tap * dilation for pixel in range(RUN_PIXELS) for tap in range(taps)})


class Code(IntEnum):
    """Elementwise functions. ADD to GATE take two operands, and the others one, with alpha and beta.

    CLAMP is Relu, Clip, and no function at all.
    """

    CLAMP = 0
    ADD = 1
    SUB = 2
    MUL = 3
    DIV = 4
    MAX = 5
    MIN = 6
    PRELU = 7
    GATE = 8
    NEG = 9
    ABS = 10
    SQRT = 11
    RECIPROCAL = 12
    CUBE = 13
    EXP = 14
    ERF = 15
    TANH = 16
    ATAN = 17
    SIGMOID = 18
    HARD_SIGMOID = 19
    LEAKY_RELU = 20
    GELU = 21
    GELU_TANH = 22
    SWISH = 23
    HARD_SWISH = 24
    THRESHOLD = 25
    SOFTSIGN = 26
    SOFTPLUS = 27
    MISH = 28
    ELU = 29


class Spread(IntEnum):
    """How a window's gradient is shared among its taps, and what the kernel's `shares` then hold."""

    TO_WINNER = 0  # The winning tap, for each pixel and channel.
    BY_WEIGHT = 1  # A weight for each tap and channel.
    EVENLY = 2  # A factor for each position in an image.


class Scaling(IntEnum):
    """How sums become bytes: a `Rounding`, or a shorter form of "twice".

    SHRINKING is for multipliers below a half, and RECTIFIED for those below a quarter, before a Relu.
    """

    RECTIFIED = 0
    TWICE = 1
    EVEN = 2
    AWAY = 3
    SHRINKING = 4


# A scaling table has these rows of int32, with an entry for each channel. A float32 multiplier takes the
# mantissa's place, and the halves of a float64 take that and the right shift's.
BIAS, MANTISSA, RIGHT_SHIFT, LEFT_SHIFT, LIMIT, SCALING_ROWS = range(6)

# A storage table has these, all as if the bytes were unsigned. FLIP is 128 if they are not.
ZERO_POINT, LOW, HIGH, FLIP = range(4)

# The search for a row's largest byte keeps its position in the rest of a word.
LAST_POSITION = 2**23 - 1
# Elements in an item of a kernel that maps a tensor to another.
RUN = 1024

MOST_BYTE_TILE_ROWS = 8
# The product by small weights needs two more registers.
SMALL_WEIGHTS_TILE_ROWS = TILE_ROWS - 1


def byte_tile_rows(vectors: int) -> int:
    """Narrow tiles of byte products are taller, to hide the latency of each sum."""
    return MOST_BYTE_TILE_ROWS if 2 * vectors <= TILE_VECTORS else TILE_ROWS
