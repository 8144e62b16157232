"""Keeps the cache under its limit, by deleting what has gone longest without use.

Walking the cache at each write would make compiling slower with every model. So writers add to a ledger,
a file whose length is the cache's size in units, and the walk happens when that is over, or once a day.
An entry that any process has mapped or is writing holds a lock, and stays.
"""

from __future__ import annotations

import fcntl
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dataflow_rt.cache import LOCK_FILE, cache_folder, cache_root
from dataflow_rt.sizes import parse_size
from dataflow_rt.staging import DRAFT_PREFIX

DEFAULT_LIMIT = "10GB"

# The cache's root may be a folder with other things in it, so only these are ever deleted.
_PURPOSES = ("artifacts", "kernels", "profiles", "sources")
_ENTRY_NAME = re.compile(rf"[0-9a-f]{{16,}}(\.json)?|{re.escape(DRAFT_PREFIX)}\w+")

_UNIT_BYTES = 32 << 10
_TRIMMED_SHARE = 0.8
_DAY_SECONDS = 24 * 3600
_UNUSED_SECONDS = 30 * _DAY_SECONDS


class _Entry(NamedTuple):
    last_used: float
    units: int
    path: Path


def mark_used(path: Path) -> None:
    with suppress(OSError):  # A cache that is read-only still serves.
        os.utime(path)


def record_write(nbytes: int) -> None:
    """Call this once the new entry is whole, and mapped if it is to stay."""
    limit = parse_size(os.environ.get("DATAFLOW_RT_CACHE_LIMIT") or DEFAULT_LIMIT, "DATAFLOW_RT_CACHE_LIMIT")
    folder = cache_folder("usage")
    with (folder / "ledger").open("ab", buffering=0) as ledger:
        ledger.write(bytes(_units(nbytes)))
        walked = folder / "walked"
        is_due = not walked.exists() or time.time() - walked.stat().st_mtime > _DAY_SECONDS
        if (before := ledger.tell()) * _UNIT_BYTES > limit or is_due:
            walked.touch()
            kept = _trim(limit // _UNIT_BYTES)
            ledger.truncate(kept + max(ledger.seek(0, os.SEEK_END) - before, 0))


def _trim(limit: int) -> int:
    """The units that are left. It goes well under the limit, so that the next write need not walk again."""
    entries = sorted(_entries())
    total = sum(entry.units for entry in entries)
    goal = limit * _TRIMMED_SHARE if total > limit else limit
    for entry in entries:
        age = time.time() - entry.last_used
        is_draft = entry.path.name.startswith(DRAFT_PREFIX)
        # Neither holds a lock while it is in use, and kernels are small and slow to make again.
        if (is_draft or entry.path.parent.name == "kernels") and age < _DAY_SECONDS:
            continue
        if (is_draft or total > goal or age > _UNUSED_SECONDS) and _delete(entry.path):
            total -= entry.units
    return total


def _entries() -> Iterator[_Entry]:
    for purpose in _PURPOSES:
        for path in (cache_root() / purpose).glob("*"):
            if _ENTRY_NAME.fullmatch(path.name) and not path.is_symlink():
                with suppress(OSError):  # Another process deleted it first.
                    files = [file.lstat() for file in _files(path)]
                    times = [path.stat().st_mtime, *(max(file.st_atime, file.st_mtime) for file in files)]
                    yield _Entry(max(times), _units(sum(file.st_size for file in files)), path)


def _delete(path: Path) -> bool:
    try:
        if not path.is_dir():
            path.unlink()
            return True
        with (path / LOCK_FILE).open("ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for file in set(_files(path)) - {path / LOCK_FILE}:
                with file.open("r+b") as maybe_mapped:
                    fcntl.flock(maybe_mapped, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Moved aside first, so that a writer finds the whole entry or none of it.
            shutil.rmtree(path.rename(path.with_name(DRAFT_PREFIX + secrets.token_hex(8))))
    except OSError:
        return False
    return True


def _files(path: Path) -> list[Path]:
    return [file for file in path.rglob("*") if file.is_file()] if path.is_dir() else [path]


def _units(nbytes: int) -> int:
    return nbytes // _UNIT_BYTES + 1
