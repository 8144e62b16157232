"""The base of every error raised on purpose."""


class Error(Exception):
    """Something that dataflow-rt refuses or cannot do. The message says why."""
