"""GridSample on images."""

from __future__ import annotations

from dataflow_rt.backends.cpu.generators.launching import is_float32, launch
from dataflow_rt.backends.cpu.kernels import load_kernel
from dataflow_rt.ir.graph import Operation
from dataflow_rt.lowering.site import Site, channels_last


def is_bilinear(operation: Operation) -> bool:
    is_plain = (
        operation.attributes["mode"] == "linear" and operation.attributes["padding_mode"] != "reflection"
    )
    return is_plain and is_float32(operation) and operation.operands[0].type.rank == 4


def grid_sample(site: Site) -> None:
    x, grid, y = site.input(0, channels_last(4)), site.input(1), site.output(0, channels_last(4))
    images, height, width, channels = x.shape
    launch(
        site,
        load_kernel("sampling.bilinear"),
        grid.size // 2,
        y,
        flops=16 * y.size + 512 * grid.size,
        x=x,
        height=height,
        width=width,
        channels=channels,
        grid=grid,
        points=grid.size // 2 // images,
        aligns_corners=int(bool(site.attributes["align_corners"])),
        repeats_border=int(site.attributes["padding_mode"] == "border"),
        y=y,
    )
