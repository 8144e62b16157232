"""Numbers of bytes as people write and read them."""

from __future__ import annotations

import re
from decimal import Decimal
from numbers import Real

from dataflow_rt.errors import Error

_SIZE = re.compile(r"(\d{1,3}(?:,\d{3})+|\d{1,20}(?:\.\d{1,20})?) ?(?:([kmgt])(i)?)?b?", re.IGNORECASE)
_PREFIXES = " KMGT"


def parse_size(size: object, name: str) -> int:
    """A positive number of bytes. `name` says what it is for.

    >>> parse_size("256MB", "limit"), parse_size("1.5 KiB", "limit"), parse_size(1e6, "limit")
    (256000000, 1536, 1000000)
    """
    nbytes = 0
    if isinstance(size, str) and (match := _SIZE.fullmatch(size.strip())):
        number, prefix, binary = match.groups()
        unit = (1024 if binary else 1000) ** _PREFIXES.index((prefix or " ").upper())
        nbytes = int(Decimal(number.replace(",", "")) * unit)
    elif isinstance(size, Real) and not isinstance(size, bool) and abs(float(size)) < 2**63:
        nbytes = int(float(size))
    if nbytes < 1:
        raise Error(
            f"{name} must be a positive number of bytes, or a size such as 256MB or 2GiB, not {size!r}"
        )
    return nbytes


def format_size(nbytes: int) -> str:
    """
    >>> format_size(512), format_size(3 << 19)
    ('512 B', '1.5 MiB')
    """
    power = min(max(int(nbytes).bit_length() - 1, 0) // 10, len(_PREFIXES) - 1)
    return f"{nbytes / 1024**power:.1f} {_PREFIXES[power]}iB" if power else f"{nbytes} B"
