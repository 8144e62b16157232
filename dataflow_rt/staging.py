"""Writing a file so that it is either whole or as it was."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dataflow_rt.errors import Error

DRAFT_PREFIX = ".writing-"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft to write, which takes the place of `path` if the block succeeds."""
    with tempfile.TemporaryDirectory(prefix=DRAFT_PREFIX, dir=path.parent) as folder:
        draft = Path(folder, path.name)
        yield draft
        os.replace(draft, path)


@contextmanager
def replacing_durably(path: Path) -> Iterator[Path]:
    """For what cannot be made again: the draft is on the disk before it takes the old file's place."""
    try:
        with replacing(path) as draft:
            yield draft
            with draft.open("rb") as file:
                os.fsync(file.fileno())
    except OSError as cause:
        raise Error(f"cannot write {path}: {cause.strerror or cause}") from cause
