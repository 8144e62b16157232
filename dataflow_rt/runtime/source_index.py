"""Remembers which artifact a model's file became, so that a second start skips parsing and passes.

An entry is found by the model's content, the options and our own source, and lists the contents of the
weight files too. So nothing stale is ever found, however a file was changed.
"""

from __future__ import annotations

import hashlib
import json
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from dataflow_rt.cache import cache_errors, cache_folder, source_digest
from dataflow_rt.eviction import mark_used, record_write
from dataflow_rt.frontends.companions import listening, will_read
from dataflow_rt.lowering.artifact import Artifact, UnusableArtifact
from dataflow_rt.options import Options
from dataflow_rt.staging import replacing

Source = Path | bytes | bytearray | memoryview

# A file this large is hashed once, and then known by its inode, size and change time, which no program
# can set. That time is coarse, so it is trusted only for a file that was at rest before it was hashed.
LARGE_FILE_BYTES = 32 << 20
SETTLED_SECONDS = 2.0


def find_artifact(source: Source, options: Options) -> Artifact | None:
    with suppress(OSError, UnusableArtifact):
        if entry := _read(_key(source, options)):
            name, companions = entry
            if all(file_digest(Path(path)) == digest for path, digest in companions.items()):
                for path in companions:  # Listeners hear of the same files as when it is loaded.
                    will_read(Path(path))
                return Artifact(cache_folder("artifacts") / name)
    return None


def build_and_remember(source: Source, options: Options, build: Callable[[], Artifact]) -> Artifact:
    """Every file is hashed before it is read and again after, in case it changes meanwhile."""
    try:
        key = _key(source, options)
    except OSError:
        return build()  # Loading says best what is wrong with the file.
    companions: dict[str, str] = {}

    def note(path: Path) -> None:
        if (name := str(path.absolute())) not in companions:
            companions[name] = file_digest(path)

    with listening(note):
        artifact = build()
    with suppress(OSError):
        if key == _key(source, options) and all(file_digest(Path(p)) == d for p, d in companions.items()):
            _write(key, [artifact.name, companions])
    return artifact


def _key(source: Source, options: Options) -> str:
    if isinstance(source, Path):  # The same file in another folder has other weight files beside it.
        content = f"{file_digest(source)} {source.absolute().parent}"
    else:
        content = hashlib.sha256(source).hexdigest()
    # These decide nothing until the model is bound.
    options = replace(options, executor="linear", granularity="auto", memory_limit=None, planner="auto")
    return f"{content} {options!r}"


def file_digest(path: Path) -> str:
    if not path.is_file():
        raise FileNotFoundError(path)
    status = path.stat()
    stamp = f"{path.absolute()} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    by_stamp = status.st_size >= LARGE_FILE_BYTES and time.time() - status.st_ctime > SETTLED_SECONDS
    if by_stamp and (known := _read(stamp)):
        return known
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if by_stamp:
        _write(stamp, digest)
    return digest


def _read(key: str) -> Any:
    """What was written under the key, or None if that is missing or damaged."""
    path = _path(key)
    with suppress(OSError):
        check, _, body = path.read_bytes().partition(b" ")
        if check.decode("latin-1") == _digest(key, body):
            mark_used(path)
            return json.loads(body)
    return None


def _write(key: str, value: object) -> None:
    body = json.dumps(value).encode()
    with replacing(_path(key)) as draft:
        draft.write_bytes(_digest(key, body).encode() + b" " + body)
    record_write(len(body))


def _path(key: str) -> Path:
    with cache_errors():
        return cache_folder("sources") / _digest(key)


def _digest(key: str, body: bytes = b"") -> str:
    return hashlib.sha256(f"{source_digest('')} {key!a} ".encode() + body).hexdigest()[:32]
