"""Sources: files that are counted once, and then streamed in order from any row."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from dataflow_rt.batch.recipe import Reading, option
from dataflow_rt.batch.sources.base import Source
from dataflow_rt.batch.sources.image_folder import ImageFolder
from dataflow_rt.batch.sources.listing import list_files
from dataflow_rt.batch.sources.tables import Tables
from dataflow_rt.errors import Error

_READING_OPTIONS = {
    "csv": ("separator", "skip_rows", "encoding"),
    "tsv": ("separator", "skip_rows", "encoding"),
    "jsonl": ("encoding",),
}


@contextmanager
def open_source(url: str, reading: Reading, out: str) -> Iterator[Source]:
    """`out` is left out of it, for an output folder may lie inside the source's."""
    with list_files(url, reading.format, out) as listing:
        for name in _READING_OPTIONS["csv"]:
            if getattr(reading, name) is not None and name not in _READING_OPTIONS.get(listing.format, ()):
                raise Error(f"{option(name)} does not apply to {url}, which is read as {listing.format}")
        yield ImageFolder(listing) if listing.format == "images" else Tables(listing, reading)
