"""Encoders turn the source's columns into the model's inputs."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dataflow_rt.batch.encoders.base import Encoder
    from dataflow_rt.batch.header import Header
    from dataflow_rt.batch.layout import Layout
    from dataflow_rt.batch.recipe import Recipe


def choose_encoder(recipe: Recipe, layout: Layout, header: Header, folder: str = "") -> Encoder:
    """`folder` is what the relative paths of images start from."""
    recipe.check_complete()
    if recipe.text is not None:
        from dataflow_rt.batch.encoders.text import TextEncoder

        return TextEncoder(recipe, layout, header)
    if recipe.image is not None:
        from dataflow_rt.batch.encoders.images import ImageEncoder

        return ImageEncoder(recipe, layout, header.find(recipe.image), folder)
    from dataflow_rt.batch.encoders.columns import ColumnEncoder, FunctionEncoder

    if recipe.preprocess is not None:
        return FunctionEncoder(recipe.preprocess, layout, header.names)
    return ColumnEncoder(recipe, layout, header)
