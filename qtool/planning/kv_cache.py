"""Gives a layout the KV cache type that a recipe asks for, and lists the types among which `--fit` may choose."""

from dataclasses import replace

from qtool.common.errors import InputError
from qtool.model.structure.outline import Outline
from qtool.model.structure.skeleton import Skeleton
from qtool.numeric.cache_formats import CacheFormat
from qtool.outputs.layout import Layout
from qtool.schema.recipe import Recipe


def with_cache_type(layout: Layout, outline: Outline, recipe: Recipe) -> Layout:
    if not recipe.has_cache_type:
        return layout
    format = layout.cache_format_named(recipe.kv_cache)
    if format is None or not isinstance(outline, Skeleton):
        raise InputError(f"--kv-cache {recipe.kv_cache} is for --format gguf or mlx. For vLLM, use --kv-cache fp8.")
    if cause := layout.cache_objection(outline, format):
        raise InputError(f"The KV cache cannot be {format.name}: {cause}. Use --kv-cache f16.")
    return replace(layout, cache_format=format)


def usable_cache_formats(layout: Layout, skeleton: Skeleton) -> list[CacheFormat]:
    return [format for format in layout.cache_formats if not layout.cache_objection(skeleton, format)]
