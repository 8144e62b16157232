"""Lets a caller hear of each file that loading reads beside the model's own."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

_LISTENERS: ContextVar[tuple[Callable[[Path], object], ...]] = ContextVar("companion listeners", default=())


def will_read(path: Path) -> None:
    """A frontend calls this first, with the path as the model names it, links unresolved."""
    for listener in _LISTENERS.get():
        listener(path)


@contextmanager
def listening(listener: Callable[[Path], object]) -> Iterator[None]:
    token = _LISTENERS.set((*_LISTENERS.get(), listener))
    try:
        yield
    finally:
        _LISTENERS.reset(token)
