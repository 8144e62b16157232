"""Finds a source's files and their format.

The list is written to a temporary file as it is made. So a million images take no memory, and a file that
appears during the job does not shift the rows.
"""

from __future__ import annotations

import json
import os
import posixpath
import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from glob import has_magic
from pathlib import Path
from typing import Any, NamedTuple

from dataflow_rt.batch.locations import is_local, resolve
from dataflow_rt.batch.recipe import FORMATS
from dataflow_rt.errors import InputError
from dataflow_rt.progress import announce

_SUFFIXES = {
    "parquet": "parquet parq pq",
    "csv": "csv",
    "tsv": "tsv tab",
    "jsonl": "jsonl ndjson",
    "npy": "npy",
    "npz": "npz",
    # HEIC cannot be decoded, and is listed so that such a photo gets an error and does not go missing.
    "images": "jpg jpeg jpe jfif png webp bmp gif tif tiff ppm pgm avif heic heif",
}
_FORMAT_OF = {f".{suffix}": name for name, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
_COMPRESSED = re.compile(r"\.(gz|bz2|xz|zst)$")
# What tells one version of a file from the next, under the names that file systems give it.
_STAMPS = ("ETag", "etag", "md5Hash", "blob_id", "CRC", "mtime", "LastModified", "last_modified", "created")


class Entry(NamedTuple):
    name: str
    """Relative to the listing's root."""
    size: int
    stamp: str


@dataclass(frozen=True)
class Listing:
    system: Any
    root: str
    format: str
    count: int
    _spool: Path

    def __iter__(self) -> Iterator[Entry]:
        with self._spool.open() as lines:
            for line in lines:
                kind, *entry = json.loads(line)
                if kind == self.format:
                    yield Entry(*entry)

    @property
    def folder(self) -> str:
        return self.root if is_local(self.system) else self.system.unstrip_protocol(self.root)

    def path(self, entry: Entry) -> str:
        return posixpath.join(self.root, entry.name)

    def is_unchanged(self, entry: Entry) -> bool:
        self.system.invalidate_cache(self.path(entry))
        return _entry(self.system.info(self.path(entry)), entry.name) == entry


@contextmanager
def list_files(url: str, wanted: str | None, out: str) -> Iterator[Listing]:
    system, path = resolve(url)
    out_system, out_path = resolve(out)
    excluded = out_path if type(out_system) is type(system) else None
    if excluded and f"{path}/".startswith(f"{excluded}/"):
        raise InputError(f"{url} is in the output folder; write the results to another")
    root, infos, by_name = _find(system, path, url, excluded)
    counts: Counter[str | None] = Counter()
    with tempfile.TemporaryDirectory(prefix="dataflow-rt-") as folder:
        spool = Path(folder, "files")
        with spool.open("w") as lines:
            for info in infos:
                kind = _format_of(info["name"])
                if wanted and (by_name or "." not in posixpath.basename(info["name"])):
                    kind = wanted
                name = info["name"].removeprefix(root).lstrip("/")
                # Spark and others keep their own notes under such names. Some cameras start names so too.
                if kind != "images" and not by_name and "/_" in f"/{name}":
                    continue
                counts[kind] += 1
                print(json.dumps([kind, *_entry(info, name)]), file=lines)
        chosen = _choose_format(counts, wanted, url)
        if others := counts.total() - counts[chosen]:
            announce(
                f"reading {url} as {chosen}, which leaves out {others:,} of its {counts.total():,} files"
            )
        yield Listing(system, root, chosen, counts[chosen], spool)


def _find(system: Any, path: str, url: str, excluded: str | None) -> tuple[str, Iterator[Any], bool]:
    """The root, each file's details in order, and whether the user named the files and not just a folder."""
    if system.isfile(path):
        return posixpath.dirname(path), iter([{**system.info(path), "name": path}]), True
    if system.isdir(path):
        return path, _walk(system, path, excluded), False
    if not has_magic(path):
        raise InputError(f"there is no file or folder {url}")
    root = posixpath.dirname(re.split(r"[*?[]", path)[0])
    matches = system.glob(path, detail=True)
    infos = (
        matches[name]
        for name in sorted(matches, key=_natural)
        if matches[name]["type"] != "directory"
        and "/." not in name[len(root) :]
        and not (excluded and name.startswith(f"{excluded}/"))
    )
    return root, infos, True


def _walk(system: Any, folder: str, excluded: str | None) -> Iterator[Any]:
    for path in sorted((name.rstrip("/") for name in system.ls(folder, detail=False)), key=_natural):
        if path in (folder, excluded) or posixpath.basename(path).startswith("."):
            continue
        try:
            info = system.info(path)
        except FileNotFoundError:  # A link to nothing is a bad row or a bad file, for its reader to report.
            info = {"type": "file"}
        if info["type"] != "directory":
            yield {**info, "name": path}
        elif not (info.get("islink") and _leads_back(path)):
            yield from _walk(system, path, excluded)


def _leads_back(link: str) -> bool:
    return any(os.path.samefile(link, parent) for parent in Path(link).parents)


def _natural(name: str) -> str:
    """A key that puts part.2 before part.10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name) + "\0" + name


def _entry(info: Any, name: str) -> Entry:
    return Entry(name, info.get("size") or 0, str(next((info[key] for key in _STAMPS if key in info), "")))


def _format_of(path: str) -> str | None:
    return _FORMAT_OF.get(posixpath.splitext(_COMPRESSED.sub("", path.lower()))[1])


def _choose_format(counts: Counter[str | None], wanted: str | None, url: str) -> str:
    known = [kind for kind, _ in counts.most_common() if kind and wanted in (None, kind)]
    # A folder of images often has a table of labels in it.
    if len(known) == 1 or known[:1] == ["images"]:
        return known[0]
    if known:
        raise InputError(f"{url} has files in several formats ({', '.join(known)}); choose one with --format")
    if wanted or not counts:
        raise InputError(f"there are no {f'{wanted} ' if wanted else ''}files in {url}")
    raise InputError(
        f"cannot tell the format of {url} by its name; give --format, one of {', '.join(FORMATS)}"
    )
