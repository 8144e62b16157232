"""What every encoder provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import MappingProxyType

import pyarrow as pa

from dataflow_rt.batch.forward import Finisher
from dataflow_rt.batch.groups import Encoded
from dataflow_rt.servants import Servants


class Encoder(ABC):
    """Made and checked by the client, then pickled to the workers with all that it has read."""

    columns: tuple[str, ...]
    """The source's columns that it reads."""
    fill: Mapping[str, int] = MappingProxyType({})
    """What pads an input, where that is not 0."""
    finish: Finisher | None = None
    """The last step, for where the model runs."""
    truncates = False
    is_quick = False
    """Whether a few cores of it keep a GPU busy."""

    @abstractmethod
    def encode(self, rows: pa.RecordBatch) -> Encoded:
        """A row that cannot be encoded gets an error, and never stops the others."""

    def encode_apart(self, rows: pa.RecordBatch, servants: Servants) -> Encoded:
        """`encode`, with any work that would hold the interpreter lock done in other processes."""
        return self.encode(rows)

    def window(self) -> int | None:
        """How many rows to encode at a time, where a whole chunk of them would be too large."""
        return None

    def row_bytes(self) -> int | None:
        """The size of an encoded row, where all have one. They are then encoded a call at a time."""
        return None

    def identity(self) -> dict[str, str]:
        """What stands for a setting that names a file, when a job is resumed: that file's content."""
        return {}
