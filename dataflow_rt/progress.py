"""Says what a slow start is doing. `logging.getLogger("dataflow_rt").setLevel("ERROR")` silences it."""

from __future__ import annotations

import logging
from functools import lru_cache

LOGGER = logging.getLogger("dataflow_rt")


@lru_cache
def announce(message: str) -> None:
    """Each message is said once."""
    # Python shows nothing below a warning unless logging is set up, and a silent wait looks like a hang.
    LOGGER.warning("dataflow-rt: %s", message)
