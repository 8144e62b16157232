"""Cuts a product's result into work items."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from dataflow_rt.backends.cpu.generators.launching import FLOPS_PER_SECOND, LEAST_SPLIT_SECONDS
from dataflow_rt.backends.cpu.host import LANES, PANEL, TILE_ROWS, round_up

# Items for each core: enough that one which falls behind can be helped.
_ITEMS_PER_CORE = 4
# With this many rows, a thread multiplies by its weights for longer than they take to arrive.
_LEAST_OWN_ROWS = 48


class Blocking(NamedTuple):
    """Blocks of nearly equal numbers of units. Each thread's items are adjacent along the outermost side."""

    row_blocks: int
    row_unit: int
    column_blocks: int
    column_unit: int
    rows_outermost: bool

    @property
    def items(self) -> int:
        return self.row_blocks * self.column_blocks

    def table(self) -> np.ndarray:
        return np.array(self, np.int64)

    def most_rows(self, rows: int) -> int:
        return min(rows, _largest_share(rows, self.row_blocks, self.row_unit))

    def most_columns(self, columns: int) -> int:
        return min(round_up(columns, LANES), _largest_share(columns, self.column_blocks, self.column_unit))


def _largest_share(length: int, shares: int, unit: int) -> int:
    return math.ceil(math.ceil(length / unit) / shares) * unit


@lru_cache(maxsize=256)
def choose_blocking(
    rows: int,
    depth: int,
    columns: int,
    groups: int,
    most_rows: int,
    cores: int,
    panel: int = PANEL,
    prepares_rows: bool = False,
) -> Blocking:
    """Rows go in blocks of at most `most_rows`, and more cuts are made only to give the cores equal work.

    A thread that keeps to its own rows finds them in its cache from layer to layer, but reads all of the
    weights. So columns are shared out only where rows are few.
    """
    tiles, panels = math.ceil(rows / TILE_ROWS), math.ceil(columns / panel)
    row_blocks = math.ceil(tiles / max(1, most_rows // TILE_ROWS))
    worth = int(2 * groups * max(rows, 16) * depth * columns / FLOPS_PER_SECOND / LEAST_SPLIT_SECONDS)
    # Where each item prepares its rows again, there are no spare ones for a thread that falls behind.
    wanted = math.ceil(min(cores * (1 if prepares_rows else _ITEMS_PER_CORE), worth) / groups)
    if wanted <= 1 or cores == 1:
        return Blocking(row_blocks, TILE_ROWS, 1, panel, True)
    if columns > rows and panels >= cores and rows < _LEAST_OWN_ROWS * cores:
        column_blocks = min(panels, wanted) if prepares_rows else panels
        if column_blocks % cores:
            row_blocks = max(row_blocks, min(tiles, math.ceil(wanted / column_blocks)))
        return Blocking(row_blocks, TILE_ROWS, column_blocks, panel, False)
    row_blocks = min(tiles, round_up(row_blocks, cores))
    return Blocking(row_blocks, TILE_ROWS, min(panels, math.ceil(wanted / row_blocks)), panel, True)
