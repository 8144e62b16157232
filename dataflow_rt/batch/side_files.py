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
    if not source.lower().endswith(".json"):
        return [line.strip() for line in text.rstrip().split("\n")]
    try:
        names = json.loads(text)
        if isinstance(names, dict):
            names = names.get("id2label", names)
        return [str(names[index if isinstance(names, list) else str(index)]) for index in range(len(names))]
    except (ValueError, KeyError, TypeError) as cause:
        raise Error(f"{source} holds neither a list of labels nor a label for each index from 0") from cause
