"""Downloads `hf://org/repo/file` into the Hugging Face cache, with the files that hold its weights."""

from __future__ import annotations

import posixpath
from pathlib import Path

from dataflow_rt.errors import ModelError
from dataflow_rt.extras import require

HUB_SCHEME = "hf://"


def download(address: str, weights: bool = True) -> Path:
    """The local file. `hf://org/repo@revision/file` pins a branch, tag or commit."""
    parts = address.removeprefix(HUB_SCHEME).split("/")
    if len(parts) < 3 or not all(parts) or ".." in parts:
        raise ModelError(f"{address!r} is not of the form hf://org/repo/file")
    repository, _, revision = "/".join(parts[:2]).partition("@")
    name = "/".join(parts[2:])
    path = _fetch(repository, name, revision or None)
    if weights and path.suffix == ".onnx":
        from dataflow_rt.frontends.onnx.reader import weight_files

        # The cache names a snapshot's folder by its commit. The weights must come from the same one.
        commit = path.parents[len(parts) - 3].name
        for location in weight_files(path):
            _fetch(repository, posixpath.join(posixpath.dirname(name), location), commit)
    return path


def _fetch(repository: str, name: str, revision: str | None) -> Path:
    require("an hf:// address", "huggingface_hub")
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, name, revision=revision))
    except Exception as cause:  # The client's errors share no base class.
        raise ModelError(f"cannot download {name} from {repository}: {cause}") from cause
