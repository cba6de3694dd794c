"""The number formats by name."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from qtool.common.errors import InputError, suggestion
from qtool.common.registry import Registry

if TYPE_CHECKING:
    from qtool.numeric.format import Format

FORMATS: "Registry[Format]" = Registry(
    {
        "int2": "qtool.numeric.integer:INT2",
        "int3": "qtool.numeric.integer:INT3",
        "int4": "qtool.numeric.integer:INT4",
        "int5": "qtool.numeric.integer:INT5",
        "int6": "qtool.numeric.integer:INT6",
        "int8": "qtool.numeric.integer:INT8",
        "nf4": "qtool.numeric.codebook:NF4",
        "fp8": "qtool.numeric.minifloat:FP8",
        "fp8-480": "qtool.numeric.minifloat:FP8_480",
        "fp6": "qtool.numeric.minifloat:FP6",
        "fp12": "qtool.numeric.minifloat:FP12",
        "row-int8": "qtool.numeric.rowwise:ROW_INT8",
        "row-int4": "qtool.numeric.rowwise:ROW_INT4",
    }
)


def named_format(name: str, **settings: Any) -> "Format":
    if name not in FORMATS:
        raise InputError(f"Unknown number format '{name}'.{suggestion(name, FORMATS)} Known: {', '.join(FORMATS)}.")
    return replace(FORMATS[name], **settings)
