"""Folds an image of few channels: each stride's block of pixels becomes one deep pixel.

The convolution then has a smaller kernel, of stride 1.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from dataflow_rt.backends.cuda.compiling import kernel_source
from dataflow_rt.backends.cuda.expressions import C_TYPES
from dataflow_rt.backends.cuda.functions import Launched
from dataflow_rt.backends.cuda.launching import Kernel, blocks_for, index_type
from dataflow_rt.backends.cuda.weights import Weights
from dataflow_rt.lowering.site import Site, any_strides
from dataflow_rt.ops.windows import Window, extent, resolve_window
from dataflow_rt.scheduler.tensors import Tensor

_THREADS = 256


def fold_stem(weights: Weights, site: Site, window: Window) -> tuple[Tensor, Tensor, Window]:
    x, filters = site.input(0, fits=any_strides), site.operand(1)
    w = weights.arranged(
        filters.name, filters.type.contents, (window.strides, window.dilations), partial(_folded, window)
    )
    sizes = [count + taps - 1 for count, taps in zip(window.output, w.shape[1:3], strict=True)]
    folded = site.extra((x.shape[0], *sizes, w.shape[-1]), w.dtype)
    threads = folded.size // 8
    source = kernel_source(
        "space_to_depth",
        SOURCE=C_TYPES[x.dtype],
        T=C_TYPES[w.dtype],
        Index=index_type(threads + _THREADS),
        CHANNELS=x.shape[1],
        BLOCK_HEIGHT=window.strides[0],
        BLOCK_WIDTH=window.strides[1],
        PACKS=w.shape[-1] // 8,
    )
    numbers = [threads, *x.shape[2:], *sizes, *window.pads_before, *x.strides]
    kernel = Kernel(source, (blocks_for(threads, _THREADS), 1), (_THREADS, 1), numbers)
    site.emit(Launched(kernel), [x], [folded], operator="SpaceToDepth")
    return folded, w, resolve_window(sizes, w.shape[1:3])


def _folded(window: Window, w: np.ndarray) -> np.ndarray:
    (down, across), (filters, channels) = window.strides, w.shape[:2]
    height, width = (int(span) for span in map(extent, window.kernel, window.dilations))
    spread = np.zeros(
        (filters, blocks_for(height, down) * down, blocks_for(width, across) * across, channels), w.dtype
    )
    spread[:, : height : window.dilations[0], : width : window.dilations[1]] = w.transpose(0, 2, 3, 1)
    blocks = spread.reshape(filters, -1, down, spread.shape[2] // across, across * channels).swapaxes(2, 3)
    deep = blocks.reshape(*blocks.shape[:3], -1)
    return np.pad(deep, [(0, 0)] * 3 + [(0, -deep.shape[-1] % 8)])
