"""An FP8 checkpoint, read as the bf16 one that it stands for."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qtool.common.errors import InputError
from qtool.storage.checkpoint import Checkpoint, Spec
from qtool.storage.decoder import Decoder
from qtool.storage.derived import Derivation, derive

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_SCALE_SUFFIXES = ("_scale_inv", "_scale")
"""Despite its name, the first is a factor like the second."""
_ACTIVATION_SCALES = (".input_scale", ".activation_scale", ".input_scale_ub", ".k_scale", ".v_scale", ".kv_scale")


class Fp8Decoder(Decoder):
    note = "The source is FP8. It is dequantized to bf16, and that is the float model in every comparison."

    def applies(self) -> bool:
        specs = self.checkpoint.specs
        holds_integers = any(name.endswith(".weight_packed") for name in specs)
        return any(spec.dtype in _FP8 for spec in specs.values()) and not holds_integers

    def decoded(self) -> Checkpoint:
        specs, derivations = self.checkpoint.specs, {}
        dropped = [name for name in specs if name.endswith(_ACTIVATION_SCALES)]
        for name, spec in specs.items():
            if spec.dtype not in _FP8:
                continue
            scales = next((name + suffix for suffix in _SCALE_SUFFIXES if name + suffix in specs), None)
            if scales is None and self.config:
                raise InputError(f"{name} is FP8, and its scales are missing. Fetch the checkpoint again.")
            block = _block(name, spec, specs[scales], self.config) if scales else (1, 1)
            compute = partial(_scaled, self.checkpoint, name, scales, block)
            derivations[name] = Derivation((name,), Spec(torch.bfloat16, spec.shape), compute)
            if scales:
                dropped.append(scales)
        return derive(self.checkpoint, derivations, dropped)


def _block(name: str, weight: Spec, scales: Spec, config: Mapping[str, Any]) -> tuple[int, ...]:
    """The rows and columns that share a scale. Only the config can tell where the last block is short."""
    grid, shape = (*scales.shape, 1, 1)[:2] if len(scales.shape) < 2 else scales.shape[-2:], weight.shape[-2:]
    groups = config.get("config_groups") or {}
    stated = [config.get("weight_block_size"), *(g.get("weights", {}).get("block_structure") for g in groups.values())]
    even = [size // count if size % count == 0 else 0 for size, count in zip(shape, grid, strict=False)]
    for block in (*filter(None, stated), even):
        if len(block) == 2 and all(block) and tuple(-(-n // b) for n, b in zip(shape, block, strict=True)) == grid:
            return tuple(block)
    raise InputError(f"The scales of {name} are {scales}, which fits no FP8 layout. Start from the float checkpoint.")


def _scaled(checkpoint: Checkpoint, name: str, scale_name: str | None, block: tuple[int, ...]) -> Tensor:
    weight = checkpoint.read(name).float()
    if scale_name:
        scales = checkpoint.read(scale_name).float()
        scales = scales.view(-1, 1) if scales.dim() < 2 else scales
        spread = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
        weight *= spread[..., : weight.shape[-2], : weight.shape[-1]]
    return weight.bfloat16()
