"""A folder of images, as a table of their paths. The lanes open the files."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from itertools import islice

import pyarrow as pa

from dataflow_rt.batch.arrow import string_array
from dataflow_rt.batch.header import Header
from dataflow_rt.batch.sources.base import Source
from dataflow_rt.batch.sources.listing import Listing

PATH, FILE = "path", "file"
_BATCH_ROWS = 4096


class ImageFolder(Source):
    """`path` is relative to the folder, and `file` can be opened from anywhere."""

    image_column = PATH

    def __init__(self, listing: Listing) -> None:
        self._listing = listing
        self.header = Header((PATH, FILE), "a folder of images")
        self.rows = listing.count
        self.folder = listing.folder
        digest = hashlib.sha256()
        for entry in listing:
            digest.update(ascii(tuple(entry)).encode())
        self.digest = digest.hexdigest()

    def batches(self, columns: Sequence[str], start: int) -> Iterator[pa.RecordBatch]:
        prefixes = [{PATH: "", FILE: f"{self.folder}/"}[self.header.find(name)] for name in columns]
        entries = islice(self._listing, start, None)
        while names := [entry.name for entry in islice(entries, _BATCH_ROWS)]:
            arrays = [string_array([prefix + name for name in names]) for prefix in prefixes]
            yield pa.RecordBatch.from_arrays(arrays, list(columns))
