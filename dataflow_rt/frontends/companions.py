"""Lets a caller hear of each file that loading reads beside the model's own."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

_LISTENER: ContextVar[Callable[[Path], object] | None] = ContextVar("companion listener", default=None)


def will_read(path: Path) -> None:
    """A frontend calls this first, with the path as the model names it, links unresolved."""
    if listener := _LISTENER.get():
        listener(path)


@contextmanager
def listening(listener: Callable[[Path], object]) -> Iterator[None]:
    token = _LISTENER.set(listener)
    try:
        yield
    finally:
        _LISTENER.reset(token)
