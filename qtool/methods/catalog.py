"""The stages by the names that recipes give them. A block gets transforms, one rounding, then refinements."""

from typing import TYPE_CHECKING

from qtool.common.registry import Registry

if TYPE_CHECKING:
    from qtool.methods.stage import Stage

TRANSFORMS: "Registry[type[Stage]]" = Registry(
    {"awq": "qtool.methods.awq:AwqScaling", "smoothing": "qtool.methods.smoothing:Smoothing"}
)
ROUNDINGS: "Registry[type[Stage]]" = Registry(
    {
        "nearest": "qtool.methods.nearest:NearestRounding",
        "compensated": "qtool.methods.gptq_rounding:GptqRounding",
    }
)
REFINEMENTS: "Registry[type[Stage]]" = Registry({"tuning": "qtool.methods.tuning:BlockTuning"})
