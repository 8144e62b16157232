"""The type of an option that counts something."""

from __future__ import annotations

from argparse import ArgumentTypeError


def count(text: str, least: int = 1) -> int:
    if not text.isdecimal() or int(text) < least:
        raise ArgumentTypeError(f"expected a whole number of {least} or more, not {text!r}")
    return int(text)
