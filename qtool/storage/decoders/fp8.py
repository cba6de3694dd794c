"""Reads an FP8 or MXFP8 checkpoint as a bf16 one."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from qtool.common.errors import InputError
from qtool.storage.checkpoint import Checkpoint, Spec
from qtool.storage.decoders.decoder import ACTIVATION_PARTS, Decoder, scale_values
from qtool.storage.derived import Derivation, derive

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_SCALE_SUFFIXES = ("_scale_inv", "_scale")
"""The suffixes of an FP8 weight's scales. Despite its name, `_scale_inv` is multiplied in like `_scale`."""
_METHODS = ("", "fp8", "fbgemm_fp8", "mxfp8", "modelopt")
_MX_GROUP = 32


class Fp8Decoder(Decoder):
    scheme = "FP8"

    def applies(self) -> bool:
        specs = self.checkpoint.specs
        holds_narrower = any(name.endswith(("weight_scale_2", "weight_packed")) for name in specs)
        return self.method in _METHODS and any(spec.dtype in FP8 for spec in specs.values()) and not holds_narrower

    def decoded(self) -> Checkpoint:
        specs = self.checkpoint.specs
        derivations = {name: fp8_weight(self, name) for name, spec in specs.items() if spec.dtype in FP8}
        dropped = [name + suffix for name in derivations for suffix in _SCALE_SUFFIXES]
        return derive(self.checkpoint, derivations, [*dropped, *(n for n in specs if n.endswith(ACTIVATION_PARTS))])


def fp8_weight(decoder: Decoder, name: str) -> Derivation:
    specs = decoder.checkpoint.specs
    scales = next((name + suffix for suffix in _SCALE_SUFFIXES if name + suffix in specs), None)
    owner = name.removesuffix("weight")
    unexplained = (other for other in specs if other.startswith(owner) and "scale" in other.removeprefix(owner))
    if scales is None and (decoder.config or any(unexplained)):
        raise decoder.refusal(f"{name} has no scales by a name that qtool knows")
    if scales and not (specs[scales].dtype.is_floating_point or specs[scales].dtype == torch.uint8):
        raise decoder.refusal(f"the scales of {name} are {specs[scales]}")
    block = _block(name, specs[name], specs[scales], decoder.config) if scales else (1, 1)

    def compute() -> Tensor:
        weight = decoder.checkpoint.read(name).float()
        if scales:
            factors = scale_values(decoder.checkpoint.read(scales)).float()
            factors = factors.view(-1, 1) if factors.dim() < 2 else factors
            spread = factors.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
            weight *= spread[..., : weight.shape[-2], : weight.shape[-1]]
        return weight.bfloat16()

    return Derivation((name,), Spec(torch.bfloat16, specs[name].shape), compute)


def _block(name: str, weight: Spec, scales: Spec, config: Mapping[str, Any]) -> tuple[int, ...]:
    """Returns the (rows, columns) that share one FP8 scale. If the last block is short, only the config can tell."""
    grid = (*scales.shape, 1, 1)[:2] if len(scales.shape) < 2 else scales.shape[-2:]
    shape = weight.shape[-2:]
    schemes = [group.get("weights") or {} for group in (config.get("config_groups") or {}).values()]
    usual = (128, 128) if str(config.get("quant_method")).lower() == "fp8" else None  # transformers' default
    stated = [config.get("weight_block_size", usual), *(scheme.get("block_structure") for scheme in schemes)]
    stated += [(1, scheme["group_size"]) for scheme in schemes if scheme.get("group_size")]
    stated += [(1, _MX_GROUP)] if scales.dtype == torch.uint8 else []
    # One scale for all, or one for each row or column, can mean only one thing.
    plain = [{1: size, size: 1}.get(count, 0) for size, count in zip(shape, grid, strict=False)]
    # A stack of experts needs scales with its own leading dimension, or else one for all.
    stacks_alike = weight.shape[:-2] == scales.shape[:-2] or scales.nbytes == scales.dtype.itemsize
    for block in (*filter(None, stated), plain):
        is_usable = stacks_alike and len(block) == 2 and all(block)
        if is_usable and tuple(-(-n // b) for n, b in zip(shape, block, strict=True)) == grid:
            return tuple(block)
    raise InputError(
        f"The scales of {name} are {scales}, which matches no FP8 block size in the config. "
        "Give its quantization_config the right weight_block_size, or start from the float checkpoint."
    )
