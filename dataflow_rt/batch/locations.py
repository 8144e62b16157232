"""Paths and URLs, as fsspec's file systems."""

from __future__ import annotations

import os
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from dataflow_rt.errors import Error


def resolve(url: str) -> tuple[Any, str]:
    """The file system, and the path in it. A local path is absolute, and has no links in its folders."""
    try:
        system, path = fsspec.url_to_fs(url) if "://" in url else (LocalFileSystem(), url)
    except (ImportError, ValueError) as cause:
        raise Error(f"cannot open {url}: {cause}") from cause
    if not is_local(system):
        return system, path.rstrip("/")
    path = os.path.expanduser(path)
    if os.path.isdir(path):
        return system, os.path.realpath(path)
    folder, name = os.path.split(path.rstrip("/"))
    return system, os.path.join(os.path.realpath(folder), name)


def is_local(system: Any) -> bool:
    return isinstance(system, LocalFileSystem)
