"""Rows as the model's inputs, and the reasons why other rows could not become any."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Group:
    """Rows of one shape. The first axis of each array follows `rows`, their places in the chunk."""

    rows: np.ndarray
    arrays: Arrays

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, taken: slice | np.ndarray) -> Group:
        return Group(self.rows[taken], {name: array[taken] for name, array in self.arrays.items()})


@dataclass
class Encoded:
    """What an encoder made of some rows. Each is in a group, or has an error."""

    groups: list[Group] = field(default_factory=list)
    errors: dict[int, str] = field(default_factory=dict)
    nulls: list[int] = field(default_factory=list)
    truncated: list[int] = field(default_factory=list)

    def add_null(self, row: int, column: str) -> None:
        if row not in self.errors:
            self.errors[row] = f"column {column!r} is null"
            self.nulls.append(row)

    def add_rows(self, rows: Mapping[int, Arrays]) -> None:
        """Group single rows by their shapes and types."""
        alike = defaultdict(list)
        for row, arrays in rows.items():
            alike[tuple((name, x.shape, x.dtype) for name, x in arrays.items())].append(row)
        for members in alike.values():
            stacked = {name: np.stack([rows[row][name] for row in members]) for name in rows[members[0]]}
            self.groups.append(Group(np.array(members), stacked))


def reason(cause: BaseException) -> str:
    """A row's error from an exception in code that is not ours."""
    return f"{type(cause).__name__}: {cause}"
