"""The files that commands write. Their names are checked before any work is done."""

from __future__ import annotations

import os
from argparse import ArgumentTypeError
from collections.abc import Callable
from pathlib import Path

from dataflow_rt.errors import Error
from dataflow_rt.staging import replacing


def check_writable(path: Path, *others: Path | str) -> None:
    """`others` are the command's files that this one must not replace."""
    if path.resolve() in [Path(other).resolve() for other in others]:
        raise Error(f"{path} is also being read or written; choose another file")
    if not path.parent.is_dir():
        raise Error(f"there is no folder {path.parent} to write {path.name} in")
    if path.exists() and not path.is_file():
        raise Error(f"{path} is not a plain file, so it cannot be replaced")
    if not os.access(path.parent, os.W_OK):
        raise Error(f"cannot write {path}: its folder is read-only")


def result_file(*suffixes: str) -> Callable[[str], Path]:
    """The suffix says what is written, and keeps a slip of the hand from replacing the model."""

    def check(text: str) -> Path:
        if Path(text).suffix not in suffixes:
            raise ArgumentTypeError(f"expected a {' or '.join(suffixes)} file, not {text!r}")
        try:
            check_writable(Path(text))
        except Error as cause:
            raise ArgumentTypeError(str(cause)) from None
        return Path(text)

    return check


def write_result(path: Path, content: str) -> None:
    with replacing(path) as draft:
        draft.write_text(content, "utf-8")
    print(f"Wrote {path}")
