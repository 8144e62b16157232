"""Looks values up in a table of keys, for the operators that hold a vocabulary."""

from __future__ import annotations

import numpy as np


def positions_in(keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Where each value stands in `keys`, or -1. Of equal keys the last counts, and NaN equals NaN.

    >>> positions_in(np.array([7.0, np.nan, 7.0]), np.array([np.nan, 7.0, 8.0])).tolist()
    [1, 2, -1]
    """
    if keys.dtype.hasobject != values.dtype.hasobject and keys.size:
        raise TypeError("strings and numbers cannot be compared")
    if not keys.size:
        return np.full(values.shape, -1, np.intp)
    order = np.argsort(keys, kind="stable")
    candidates = order[np.searchsorted(keys[order], values, side="right") - 1]
    found = keys[candidates] == values
    if keys.dtype.kind == "f":
        found |= np.isnan(keys[candidates]) & np.isnan(values)
    return np.where(found, candidates, -1)
