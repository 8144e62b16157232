"""Renews locks and thread pools in a forked child, where the threads behind them are gone."""

from __future__ import annotations

import os
from weakref import WeakSet


class ForkAware:
    """An object whose `renew` makes all of its thread-related state, at the start and after each fork."""

    def __init__(self) -> None:
        self.renew()
        _LIVING.add(self)

    def renew(self) -> None:
        """Make the locks and pools afresh."""


_LIVING: WeakSet[ForkAware] = WeakSet()


def _renew_all() -> None:
    for instance in list(_LIVING):
        instance.renew()


os.register_at_fork(after_in_child=_renew_all)
