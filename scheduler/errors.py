"""The base of every error raised on purpose, and those that the scheduler raises."""


class Error(Exception):
    """Something that dataflow-rt refuses or cannot do. The message says why."""


class MemoryLimitError(Error):
    """`memory_limit` is too small. `needed_bytes` is the least that would do, as far as it is known."""

    def __init__(self, message: str, needed_bytes: int = 0) -> None:
        super().__init__(message)
        self.needed_bytes = needed_bytes
