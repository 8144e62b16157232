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
# Fewer do where rows are prepared, since threads that share out columns would each prepare them all.
_LEAST_OWN_ROWS, _LEAST_OWN_PREPARED_ROWS = 110, 48
# A core does about this many multiplications in the time that it takes to fetch a number.
_PRODUCTS_PER_FETCH = 32


class Product(NamedTuple):
    """`groups` matrix products of one size. `depth` counts all the `taps` of a convolution's window."""

    rows: int
    depth: int
    columns: int
    groups: int
    taps: int = 1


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


def _column_teams(tiles: int, panels: int, panel: int, taps: int, cores: int) -> int:
    """How many teams of threads should share out the columns. A team's threads share out the rows.

    One core fetches from the others or from memory far more slowly than all of them can together.
    """

    def cost(teams: int) -> float:
        height, width = math.ceil(tiles / (cores // teams)) * TILE_ROWS, math.ceil(panels / teams) * panel
        return height * width + _PRODUCTS_PER_FETCH * (width + height / taps)

    return min(range(1, min(cores, panels) + 1), key=cost)


@lru_cache(maxsize=256)
def choose_blocking(
    product: Product, most_rows: int, cores: int, panel: int = PANEL, prepares_rows: bool = False
) -> Blocking:
    """Rows go in blocks of at most `most_rows`, and more cuts are made only to give the cores equal work.

    A thread that keeps to its own rows finds them in its cache from layer to layer, but reads all of the
    weights. So columns are shared out only where each thread's rows would be few.
    """
    rows, depth, columns, groups, taps = product
    tiles, panels = math.ceil(rows / TILE_ROWS), math.ceil(columns / panel)
    row_blocks = math.ceil(tiles / max(1, most_rows // TILE_ROWS))
    worth = int(2 * groups * max(rows, 16) * depth * columns / FLOPS_PER_SECOND / LEAST_SPLIT_SECONDS)
    # Where each item prepares its rows again, there are no spare ones for a thread that falls behind.
    wanted = math.ceil(min(cores * (1 if prepares_rows else _ITEMS_PER_CORE), worth) / groups)
    if wanted <= 1 or cores == 1:
        return Blocking(row_blocks, TILE_ROWS, 1, panel, True)
    has_few_rows = rows < (_LEAST_OWN_PREPARED_ROWS if prepares_rows else _LEAST_OWN_ROWS) * cores
    teams = _column_teams(tiles, panels, panel, taps, cores) if has_few_rows else 1
    if teams == cores:
        column_blocks = min(panels, wanted) if prepares_rows else panels
        if column_blocks % cores and cores <= _ITEMS_PER_CORE:
            row_blocks = max(row_blocks, min(tiles, math.ceil(wanted / column_blocks)))
        return Blocking(row_blocks, TILE_ROWS, column_blocks, panel, False)
    if teams > 1:  # One item for each thread, which then fetches its weights at an even pace.
        return Blocking(min(tiles, round_up(row_blocks, cores // teams)), TILE_ROWS, teams, panel, False)
    row_blocks = min(tiles, round_up(row_blocks, cores))
    return Blocking(row_blocks, TILE_ROWS, min(panels, math.ceil(wanted / row_blocks)), panel, True)
