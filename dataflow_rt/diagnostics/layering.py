"""Lays a directed graph out in rows, so that every edge points down and passes between the boxes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

_GAP = 18.0
_SWEEPS = 12


@dataclass(eq=False)
class Spot:
    """A place in a row: a box, or with no width, the point where a long edge passes."""

    row: int
    width: float
    x: float = 0.0
    above: list[Spot] = field(default_factory=list)
    below: list[Spot] = field(default_factory=list)


def lay_out(widths: Sequence[float], sources: Sequence[Sequence[int]]) -> list[Spot]:
    """A spot for each node, and after them those of long edges. Nodes come after their sources."""
    rows = _rows(sources)
    spots = [Spot(row, width) for row, width in zip(rows, widths, strict=True)]
    # All of a node's long edges share one line, and each leaves it just above its target.
    lines = [[spot] for spot in spots]
    for target, own in enumerate(sources):
        for source in own:
            line = lines[source]
            while line[-1].row < rows[target] - 1:
                line.append(Spot(line[-1].row + 1, 0))
                spots.append(line[-1])
                _link(line[-2], line[-1])
            _link(line[rows[target] - 1 - rows[source]], spots[target])
    by_row = defaultdict(list)
    for spot in spots:
        by_row[spot.row].append(spot)
    _arrange([by_row[row] for row in sorted(by_row)])
    _straighten([line[1:] for line in lines if line[1:]], by_row)
    return spots


def _rows(sources: Sequence[Sequence[int]]) -> list[int]:
    """As early as possible; then side chains that start from nothing sink to where they are needed."""
    rows: list[int] = []
    targets: list[list[int]] = [[] for _ in sources]
    for index, own in enumerate(sources):
        rows.append(1 + max((rows[source] for source in own), default=-1))
        for source in own:
            targets[source].append(index)
    for index in reversed(range(len(sources))):
        if targets[index] and all(len(targets[source]) == 1 for source in sources[index]):
            rows[index] = min(rows[target] for target in targets[index]) - 1
    return rows


def _link(upper: Spot, lower: Spot) -> None:
    upper.below.append(lower)
    lower.above.append(upper)


def _arrange(rows: Sequence[list[Spot]]) -> None:
    """Sweep down and up, moving each spot towards its neighbours as far as the others in its row allow."""
    from scipy.optimize import isotonic_regression

    for sweep in range(_SWEEPS):
        for row in reversed(rows) if sweep % 2 else rows:
            wanted = {spot: _wanted(spot, spot.above + spot.below if sweep else spot.above) for spot in row}
            row.sort(key=wanted.__getitem__)
            widths = np.array([spot.width for spot in row])
            packed = np.cumsum(widths + _GAP) - widths / 2
            shifts = isotonic_regression(np.array([wanted[spot] for spot in row]) - packed).x
            places = packed + shifts
            if widths.any():  # Centred, or a long graph would drift to one side.
                places -= (
                    (places - widths / 2)[widths > 0].min() + (places + widths / 2)[widths > 0].max()
                ) / 2
            for spot, x in zip(row, places, strict=True):
                spot.x = float(x)


def _straighten(lines: Sequence[list[Spot]], by_row: Mapping[int, list[Spot]]) -> None:
    """A line that passes outside any row's boxes runs straight, clear of all. Shorter ones go inside."""
    reach = {row: max(abs(x.x) + x.width / 2 if x.width else 0 for x in own) for row, own in by_row.items()}
    edges = {1: dict(reach), -1: dict(reach)}
    for line in sorted(lines, key=len):
        if any(abs(spot.x) > reach[spot.row] for spot in line):
            side = 1 if sum(spot.x for spot in line) > 0 else -1
            distance = _GAP + max(edges[side][spot.row] for spot in line)
            for spot in line:
                spot.x, edges[side][spot.row] = side * distance, distance


def _wanted(spot: Spot, neighbours: Sequence[Spot]) -> float:
    """Boxes line up with boxes and lines with lines, which keeps both straight."""
    weights = [8 if bool(other.width) == bool(spot.width) else 1 for other in neighbours]
    return fmean([other.x for other in neighbours], weights) if neighbours else spot.x
