"""Runs kernels with every buffer next to an unreadable page, so that any access out of bounds is a crash."""

import ctypes
import mmap
import os
from functools import cache

import numpy as np
import pytest

import dataflow_rt as dfrt
from dataflow_rt.lowering.backend import Backend
from dataflow_rt.lowering.binding import signature_of
from dataflow_rt.lowering.packings import Packing
from dataflow_rt.lowering.reference import ReferenceFunction
from dataflow_rt.scheduler.memory import HostMemory
from tests.core.checks import assert_close, graph_of, reference

SEEDS = range(int(os.environ.get("SEEDS", "40")))

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_GUARD_BYTES = 64 * mmap.PAGESIZE


def guarded(nbytes, at_end, contents=None):
    """Bytes that touch a guard on one side. They are NaN, or else the `contents`, and then read-only."""
    span = -(-max(nbytes, 1) // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, span + 2 * _GUARD_BYTES, mmap.MAP_PRIVATE), np.uint8)
    usable = pages[_GUARD_BYTES:-_GUARD_BYTES]
    usable[:] = 0xFF
    block = usable[span - nbytes :] if at_end else usable[:nbytes]
    access = mmap.PROT_READ | mmap.PROT_WRITE
    if contents is not None:
        block[:], access = np.frombuffer(contents.tobytes(), np.uint8), mmap.PROT_READ
    assert _mprotect(pages.ctypes.data, pages.size, 0) == 0
    assert _mprotect(usable.ctypes.data, span, access) == 0
    return block


def guarded_copy(array, at_end):
    return guarded(array.nbytes, at_end, array).view(array.dtype).reshape(array.shape)


def _guard_everything(patch, at_end, each_buffer):
    view, packed = HostMemory.view, Packing.get
    own_block = cache(lambda buffer: guarded(buffer.nbytes, at_end))
    arenas = []

    def allocate_arena(_, nbytes):
        arenas.append(guarded(nbytes, at_end))
        return arenas[-1]

    def view_apart(memory, block, tensor, start):
        if each_buffer and any(block is arena for arena in arenas):
            block, start = own_block(tensor.buffer), 0
        return view(memory, block, tensor, start)

    patch.setattr(HostMemory, "allocate", lambda _, nbytes: guarded(nbytes, at_end))
    patch.setattr(HostMemory, "allocate_arena", allocate_arena)
    patch.setattr(HostMemory, "view", view_apart)
    patch.setattr(Backend, "pin", lambda _, constant: guarded_copy(constant, at_end))
    patch.setattr(Packing, "get", cache(lambda packing: guarded_copy(packed(packing), at_end)))


def run_guarded(graph, inputs, threads=1):
    """The outputs, which must be the same with guards on either side, and with native calls merged."""
    results = []
    # Without poison, steps are merged and address the arena as a whole.
    for at_end, poison in (True, True), (False, True), (True, False):
        with pytest.MonkeyPatch.context() as patch:
            _guard_everything(patch, at_end, each_buffer=poison)
            with dfrt.compile(graph, "cpu", "linear", threads=threads, poison=poison) as model:
                results.append(model.run({name: guarded_copy(x, at_end) for name, x in inputs.items()}))
                (part,) = model.engine.parts(signature_of(list(inputs.values())))
        steps = [step for task in part.binding.tasks for step in task.plan.steps]
        assert not [step.operator for step in steps if isinstance(step.function, ReferenceFunction)]
        assert_close(results[-1], results[0], tolerance=0)
    return results[0]


def run_kernel(body, threads=1, **inputs):
    return run_guarded(graph_of(body, **inputs), inputs, threads)["y"]


def check_kernel(body, threads=1, tolerance=2e-5, **inputs):
    graph = graph_of(body, **inputs)
    assert_close(run_guarded(graph, inputs, threads), reference(graph, inputs), tolerance)
