"""The stages that a recipe names."""

from qtool.methods.catalog import REFINEMENTS, ROUNDINGS, TRANSFORMS
from qtool.methods.pipeline import Pipeline
from qtool.schema.recipe import Recipe


def pipeline_of(recipe: Recipe) -> Pipeline:
    refinements = [*recipe.refinements, "tuning"] if recipe.tuning_steps else recipe.refinements
    return Pipeline(
        [TRANSFORMS[name]() for name in recipe.transforms],
        ROUNDINGS[recipe.rounding](),
        [REFINEMENTS[name](recipe.tuning_steps) for name in dict.fromkeys(refinements)],
        recipe.has_static_scales,
        recipe.uses_yaqa,
    )
