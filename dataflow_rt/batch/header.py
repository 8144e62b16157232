"""A source's column names, and finding one among them."""

from __future__ import annotations

from dataclasses import dataclass

from dataflow_rt.errors import InputError

_MOST_SHOWN = 30


@dataclass(frozen=True)
class Header:
    names: tuple[str, ...]
    origin: str = "the source"
    advice: str = ""

    def match(self, wanted: str) -> str | None:
        """The column of that name, or the only one that differs in letter case or surrounding spaces."""
        if wanted in self.names:
            return wanted
        alike = [name for name in self.names if name.strip().casefold() == wanted.strip().casefold()]
        # DuckDB reads a CSV's Text and text as Text and text_1, and then the first is not the one wanted.
        return alike[0] if len(alike) == 1 and f"{wanted}_1" not in self.names else None

    def find(self, wanted: str) -> str:
        name = self.match(wanted)
        if name is None:
            raise InputError(f"there is no column {wanted!r}; {self}")
        return name

    def __str__(self) -> str:
        shown = ", ".join(repr(name[:80]) for name in self.names[:_MOST_SHOWN]) or "no columns"
        more = f" and {len(self.names) - _MOST_SHOWN} more" if len(self.names) > _MOST_SHOWN else ""
        return f"{self.origin} has {shown}{more}{self.advice}"
