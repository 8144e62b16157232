"""Machine code in the cache, behind a checksum, since damaged code would crash the process."""

from __future__ import annotations

import zlib
from collections.abc import Callable

from dataflow_rt.cache import cache_errors, cache_folder
from dataflow_rt.eviction import mark_used
from dataflow_rt.staging import replacing


def stored_code(name: str, build: Callable[[], bytes]) -> bytes:
    """`name` is a digest of all that the code depends on, or a file in a folder that has such a name."""
    with cache_errors():
        path = cache_folder("kernels") / name
        stored = path.read_bytes() if path.exists() else b""
    if stored[:4] == _checksum(stored[4:]) and stored[4:]:
        mark_used(path)
        return stored[4:]
    code = build()
    with cache_errors():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with replacing(path) as draft:
            draft.write_bytes(_checksum(code) + code)
    return code


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4, "little")
