"""Where compiled kernels and artifacts are kept. All of it can be deleted, and is then made again."""

from __future__ import annotations

import fcntl
import hashlib
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO

import platformdirs

from dataflow_rt.errors import Error
from dataflow_rt.staging import DRAFT_PREFIX

LOCK_FILE = "lock"

_ADVICE = "set DATAFLOW_RT_CACHE to a folder that only you can write to"


def cache_root() -> Path:
    return Path(os.environ.get("DATAFLOW_RT_CACHE") or platformdirs.user_cache_path("dataflow-rt")).absolute()


def cache_folder(purpose: str) -> Path:
    """Private to the user, since what is read from it is run. Name each entry in it by a hex digest."""
    root = cache_root()
    folder = root / purpose
    if not folder.exists():
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
    outer, inner = root.stat(), folder.stat()
    # In a sticky folder such as /tmp, others cannot swap ours for theirs.
    if outer.st_uid not in (0, os.geteuid()) or (_others_write(outer) and not outer.st_mode & stat.S_ISVTX):
        raise Error(f"other users can change the cache in {root}; {_ADVICE}")
    if inner.st_uid != os.geteuid() or _others_write(inner):
        raise Error(f"other users can change the cache in {folder}; delete it, or {_ADVICE}")
    if inner.st_mode & 0o077:
        folder.chmod(0o700)
    return folder


def _others_write(status: os.stat_result) -> bool:
    """Many systems give each user a group of their own, and make new folders writable by it."""
    by_group = status.st_mode & stat.S_IWGRP and status.st_gid != os.getegid()
    return bool(by_group or status.st_mode & stat.S_IWOTH)


@contextmanager
def cache_errors() -> Iterator[None]:
    try:
        yield
    except OSError as cause:
        raise Error(f"cannot use the cache ({cause}); free some space, or {_ADVICE}") from cause


@contextmanager
def writing_to(entry: Path) -> Iterator[None]:
    """Make an entry's folder, and be its only writer. Those who wait then share what the first one made."""
    with _locked(entry) as lock:
        try:
            for draft in entry.glob(f"{DRAFT_PREFIX}*"):  # Left by a writer that was killed.
                shutil.rmtree(draft)
            yield
        finally:  # Closing would not do: a child that was forked meanwhile holds the file open too.
            fcntl.flock(lock, fcntl.LOCK_UN)


def _locked(entry: Path) -> IO[bytes]:
    """Eviction can take the folder away until its lock is ours, and then it is made again."""
    while True:
        entry.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        entry.parent.mkdir(mode=0o700, exist_ok=True)
        with suppress(FileExistsError):
            entry.mkdir(mode=0o700)
        if entry.is_symlink() or entry.is_file():
            entry.unlink()
        with suppress(FileNotFoundError), ExitStack() as stack:
            lock = stack.enter_context((entry / LOCK_FILE).open("ab"))
            fcntl.flock(lock, fcntl.LOCK_EX)
            if os.path.samestat(os.fstat(lock.fileno()), (entry / LOCK_FILE).stat()):
                stack.pop_all()
                return lock


@cache
def source_digest(subfolder: str) -> str:
    """A hash of part of our own source, so that nothing made by other code is ever reused."""
    digest = hashlib.sha256()
    for folder, _, names in sorted(os.walk(Path(__file__).parent / subfolder, followlinks=True)):
        for name in sorted(name for name in names if name.endswith(".py")):
            digest.update(Path(folder, name).read_bytes())
    return digest.hexdigest()[:16]
