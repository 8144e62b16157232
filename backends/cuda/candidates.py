"""The ways to compute a product: by a library, with a pass for what it leaves out, or by our own kernels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from dataflow_rt.backends.cuda import float_product, hopper
from dataflow_rt.backends.cuda.cublas import Gemm
from dataflow_rt.backends.cuda.epilogue import finishing_pass
from dataflow_rt.backends.cuda.launching import in_turn
from dataflow_rt.backends.cuda.problems import Candidate, Matrices, Product

# Each of cuDNN's plans loads a kernel, which is most of a first call.
_CUDNN_PLANS = 4


def candidates_for(product: Product) -> list[Candidate]:
    # First, so that these compile while the libraries start.
    found = hopper.products(product) + float_product.products(product)
    fused = product if product.has_relu else replace(product, activation=None)
    bare = product.bare
    library = _finished(_from_library(fused), fused, product)
    # Depthwise convolutions have quick kernels only without an epilogue.
    if fused != bare and (not library or product.group > 1):
        library += _finished(_from_library(bare), bare, product)
    return library + found or _finished(_from_library(bare, last_resort=True), bare, product)


def _from_library(product: Product, last_resort: bool = False) -> list[Candidate]:
    if product.is_matrix_product and not last_resort:
        depth = product.x[-1]
        x, w = Matrices(product.rows, depth, depth, 1), Matrices(depth, product.filters, 1, depth)
        w = w if depth > 1 else Matrices(1, product.filters, product.filters, 1)
        epilogue = (product.has_bias, product.has_residual, product.has_relu)
        return Gemm(product.dtype, product.allows_tf32, x, w, *epilogue, product.sum_dtype).candidates()
    from dataflow_rt.backends.cuda.cudnn_graphs import convolutions

    return convolutions(product, _CUDNN_PLANS, last_resort)


def _finished(candidates: Sequence[Candidate], done: Product, wanted: Product) -> list[Candidate]:
    """Each followed by a pass over the result that applies what it leaves out."""
    if done == wanted or not candidates:
        return list(candidates)
    epilogue = finishing_pass(done, wanted)
    return [c._replace(name=f"{c.name} and a pass", launch=in_turn(c.launch, epilogue)) for c in candidates]
