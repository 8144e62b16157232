"""Where compiled kernels and artifacts are kept. All of it can be deleted, and is then made again."""

from __future__ import annotations

import hashlib
import os
from functools import cache
from pathlib import Path

import platformdirs


def cache_folder(purpose: str) -> Path:
    """Private to the user, since what is read from it is run."""
    root = Path(os.environ.get("DATAFLOW_RT_CACHE") or platformdirs.user_cache_path("dataflow-rt"))
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    (root / purpose).mkdir(mode=0o700, exist_ok=True)
    return (root / purpose).absolute()


@cache
def source_digest(subfolder: str) -> str:
    """A hash of part of our own source, so that nothing made by other code is ever reused."""
    digest = hashlib.sha256()
    for folder, _, names in sorted(os.walk(Path(__file__).parent / subfolder, followlinks=True)):
        for name in sorted(name for name in names if name.endswith(".py")):
            digest.update(Path(folder, name).read_bytes())
    return digest.hexdigest()[:16]
