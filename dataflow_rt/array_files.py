"""Named arrays in .npz files, never pickled."""

from __future__ import annotations

import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from dataflow_rt.errors import Error, InputError
from dataflow_rt.ir.types import Array
from dataflow_rt.staging import replacing


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                return {
                    name.removesuffix(".npy"): np.lib.format.read_array(
                        archive.open(name), allow_pickle=False
                    )
                    for name in archive.namelist()
                    if name.endswith(".npy") and not name.startswith("__MACOSX/")
                }
        except Exception as cause:  # Damage comes out of zipfile and NumPy as a dozen kinds of exception.
            raise InputError(
                f"{path} is not an .npz file of plain arrays, as numpy.savez writes: {cause}"
            ) from cause


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """Unlike `numpy.savez`, this takes any name, and leaves either the whole file or the old one."""
    with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, array in arrays.items():
            if not isinstance(array, np.ndarray):
                raise Error(f"{name!r} is not a tensor, and an .npz file holds only those")
            if array.dtype.hasobject:
                array = array.astype(str)
            elif array.dtype.isbuiltin == 2:  # bfloat16 and the like, which the format has no name for.
                array = array.astype(np.float32 if "float" in array.dtype.name else np.int8)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
