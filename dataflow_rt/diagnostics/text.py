"""Plain tables, and names from a model made safe to show."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

_NUMBER = re.compile(r"[-\d.,]*( ?(%|[KMGT]iB|B))?")


def printable(text: object, most: int = 200) -> str:
    """With no control characters, and shortened from the front, since exporters' names differ at the end."""
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))
    return shown if len(shown) <= most else "..." + shown[3 - most :]


def table(rows: Iterable[Sequence[object]], headings: Sequence[str] = ()) -> str:
    """Indented, with columns of numbers aligned on the right."""
    body = [[printable(cell) for cell in row] for row in rows]
    is_numeric = [all(map(_NUMBER.fullmatch, column)) for column in zip(*body, strict=True)]
    lines = [list(headings), *body] if headings and body else body
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]

    def aligned(line: Sequence[str]) -> str:
        cells = zip(line, widths, is_numeric, strict=True)
        return "  ".join(cell.rjust(width) if right else cell.ljust(width) for cell, width, right in cells)

    return "\n".join(f"  {aligned(line)}".rstrip() for line in lines) or "  none"


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.{3 if seconds < 1e-3 else 2 if seconds < 0.1 else 0}f}"
