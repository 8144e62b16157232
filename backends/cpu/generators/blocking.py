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
def choose_blocking(rows: int, depth: int, columns: int, groups: int, most_rows: int, cores: int) -> Blocking:
    """Rows go in blocks of at most `most_rows`, and more cuts are made only to give the cores equal work.

    Each thread reads the whole of the side that is not cut, so it is the larger side that is cut.
    """
    tiles, panels = math.ceil(rows / TILE_ROWS), math.ceil(columns / PANEL)
    row_blocks = math.ceil(tiles / max(1, most_rows // TILE_ROWS))
    worth = int(2 * groups * rows * depth * columns / FLOPS_PER_SECOND / LEAST_SPLIT_SECONDS)
    wanted = math.ceil(min(_ITEMS_PER_CORE * cores, worth) / groups) if cores > 1 else 1
    if wanted <= 1:
        return Blocking(row_blocks, TILE_ROWS, 1, PANEL, True)
    if columns > rows and panels >= cores:
        column_blocks = panels
        if panels % cores:
            row_blocks = max(row_blocks, min(tiles, math.ceil(wanted / panels)))
        return Blocking(row_blocks, TILE_ROWS, column_blocks, PANEL, False)
    row_blocks = min(tiles, round_up(row_blocks, cores))
    column_blocks = min(panels, math.ceil(wanted / row_blocks))
    return Blocking(row_blocks, TILE_ROWS, column_blocks, PANEL, True)
