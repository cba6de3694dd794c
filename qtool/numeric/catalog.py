"""The number formats by name."""

from dataclasses import replace
from typing import Any

import torch

from qtool.errors import InputError, suggestion
from qtool.numeric.codebook import NF4_LEVELS, Codebook
from qtool.numeric.format import Format
from qtool.numeric.integer import Integer
from qtool.numeric.minifloat import Minifloat
from qtool.numeric.rowwise import Rowwise

FORMATS: dict[str, Format] = {
    number.name: number
    for number in (
        *(Integer(name=f"int{bits}", bits=bits) for bits in (2, 3, 4, 5, 6, 8)),
        Codebook(name="nf4", bits=4, levels=NF4_LEVELS),
        Minifloat(name="fp8", bits=8, mantissa_bits=3, largest=448),
        Minifloat(name="fp8-480", bits=8, mantissa_bits=3, largest=480),
        Minifloat(name="fp6", bits=6, mantissa_bits=2, largest=28),
        Minifloat(name="fp12", bits=12, mantissa_bits=7, largest=510),
        Rowwise(name="row-int8", bits=8),
        Rowwise(name="row-int4", bits=4, scale_dtype=torch.float16),
    )
}


def named_format(name: str, **settings: Any) -> Format:
    if name not in FORMATS:
        raise InputError(f"Unknown number format '{name}'.{suggestion(name, FORMATS)} Known: {', '.join(FORMATS)}.")
    return replace(FORMATS[name], **settings)
