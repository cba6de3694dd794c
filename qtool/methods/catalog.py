"""Registers transforms and roundings by their names in recipes. A block gets its transforms, then one rounding."""

from typing import TYPE_CHECKING

from qtool.common.registry import Registry

if TYPE_CHECKING:
    from qtool.methods.stage import Rounding, Transform

TRANSFORMS: "Registry[type[Transform]]" = Registry(
    {"awq": "qtool.methods.scaling.awq:AwqScaling", "smoothing": "qtool.methods.scaling.smoothing:Smoothing"}
)
ROUNDINGS: "Registry[type[Rounding]]" = Registry(
    {
        "nearest": "qtool.methods.nearest:NearestRounding",
        "compensated": "qtool.methods.gptq.rounding:GptqRounding",
        "low-rank": "qtool.methods.gptq.low_rank_rounding:LowRankRounding",
    }
)
