"""A cache file mapped read-only, which holds no descriptor and cannot be evicted while it is mapped.

Python's own `mmap` keeps a descriptor for each map, so a few hundred live models would use them all up.
"""

from __future__ import annotations

import ctypes
import fcntl
import mmap
import os
import weakref
import zlib
from typing import IO

import numpy as np
from numpy.lib.array_utils import byte_bounds

_LIBC = ctypes.CDLL(None, use_errno=True)
_LIBC.mmap.restype = ctypes.c_ssize_t
_LIBC.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_LIBC.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_LIBC.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

_CHUNK_BYTES = 8 << 20


class _Pages:
    """The base of every array on the map, so that it goes when the last of them does."""

    def __init__(self, address: int, nbytes: int) -> None:
        self.__array_interface__ = {
            "data": (address, True),
            "shape": (nbytes,),
            "typestr": "|u1",
            "version": 3,
        }
        # Not at exit, when other threads may still be running kernels on it.
        weakref.finalize(self, _LIBC.munmap, address, nbytes).atexit = False


def map_file(file: IO[bytes]) -> np.ndarray:
    """The bytes of a file that is not empty. The lock lasts as long as the map, which keeps the file open."""
    fcntl.flock(file, fcntl.LOCK_SH)
    nbytes = os.fstat(file.fileno()).st_size
    address = _LIBC.mmap(None, nbytes, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), file.name)
    return np.asarray(_Pages(address, nbytes))


def release_pages(array: np.ndarray) -> None:
    """Take part of a mapped file out of this process's memory. It comes back when it is next read."""
    start, end = byte_bounds(array)
    start -= start % mmap.PAGESIZE
    _LIBC.madvise(start, end - start, mmap.MADV_DONTNEED)


def checksum(mapped: np.ndarray) -> int:
    """The CRC-32 of part of a mapped file, leaving none of it resident."""
    crc = 0
    for start in range(0, mapped.size, _CHUNK_BYTES):
        chunk = mapped[start : start + _CHUNK_BYTES]
        crc = zlib.crc32(chunk.data, crc)
        release_pages(chunk)
    release_pages(mapped)
    return crc


def return_freed_memory(nbytes: int) -> None:
    """Call after freeing the arrays that a file now stands for. glibc would keep them on its heap."""
    if nbytes > _CHUNK_BYTES and hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)
