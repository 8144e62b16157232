"""The small files that go with a model: its tokenizer and its labels."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dataflow_rt.errors import Error
from dataflow_rt.frontends.hub import HUB_SCHEME, download

_TOKENIZER = "tokenizer.json"


def read_text(source: str, what: str) -> str:
    try:
        if source.startswith(HUB_SCHEME) or "://" not in source:
            path = download(source) if source.startswith(HUB_SCHEME) else Path(source)
            return path.read_text("utf-8-sig")
        import fsspec

        with fsspec.open(source, "rt", encoding="utf-8-sig") as file:
            return file.read()
    except (OSError, ValueError, ImportError) as cause:
        raise Error(f"cannot read the {what} from {source}: {cause}") from cause


def tokenizer_beside(model: Any) -> str | None:
    """Where exporters leave it: with the model, or above the folder `onnx` that holds the model."""
    if isinstance(model, str) and model.startswith(HUB_SCHEME):
        return "/".join([*model.split("/")[:4], _TOKENIZER])
    if not isinstance(model, str | os.PathLike):
        return None
    folder = Path(model).absolute().parent
    candidates = [folder, folder.parent] if folder.name == "onnx" else [folder]
    return next((str(x / _TOKENIZER) for x in candidates if (x / _TOKENIZER).is_file()), None)


def read_labels(source: str | Sequence[str]) -> list[str]:
    """A list, a text file with a name on each line, or JSON: a list, or a config.json with `id2label`."""
    if not isinstance(source, str):
        return list(map(str, source))
    text = read_text(source, "labels")
    if source.lower().endswith(".json"):
        return _json_labels(text, source)
    return [line.strip() for line in text.rstrip().split("\n")] if text.strip() else []


def _json_labels(text: str, source: str) -> list[str]:
    try:
        names = json.loads(text)
    except ValueError as cause:
        raise Error(f"{source} is not JSON: {cause}") from cause
    if isinstance(names, dict) and isinstance(names := names.get("id2label", names), dict):
        names = [names.get(str(index)) for index in range(len(names))]
    if not isinstance(names, list):
        raise Error(f"{source} must hold a list of labels, or an object with one for each index from 0")
    for index, name in enumerate(names):
        if not isinstance(name, str | int):
            raise Error(f"{source} has no label for class {index}; it needs a list of names, or an id2label")
    return list(map(str, names))
