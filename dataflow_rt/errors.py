"""The kinds of `Error`, by who can mend them."""

from dataflow_rt.scheduler.errors import Error, MemoryLimitError

__all__ = ["DivergenceError", "Error", "ExecutionError", "InputError", "MemoryLimitError", "ModelError"]


class ModelError(Error):
    """The model is damaged, invalid or unsupported."""


class InputError(Error):
    """The caller's inputs do not fit the model."""


class ExecutionError(Error):
    """An operation failed on the data that it was given."""


class DivergenceError(Error):
    """A step of training gave numbers that are not finite, and so was not taken."""
