"""Builds the transforms and the rounding that a recipe names."""

from qtool.methods.catalog import ROUNDINGS, TRANSFORMS
from qtool.methods.pipeline import Pipeline
from qtool.schema.recipe import Recipe


def pipeline_of(recipe: Recipe) -> Pipeline:
    return Pipeline(
        [TRANSFORMS[name]() for name in recipe.transforms],
        ROUNDINGS[recipe.rounding](),
        recipe.has_static_scales,
        recipe.uses_yaqa,
        recipe.error_correction and ROUNDINGS[recipe.rounding].compensates(),
    )
