"""A recipe's stages, run on one block: transforms that keep its function, then rounding."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from qtool.methods import awq
from qtool.methods.hessians import gather_hessians
from qtool.methods.nearest import round_nearest
from qtool.model.block import Block, Call
from qtool.model.folds import find_folds
from qtool.model.layers import Layer
from qtool.model.trace import Wiring, trace_wiring
from qtool.numeric.format import Format, Quantized


@dataclass(frozen=True)
class Calibration:
    """Data for one block."""

    probe: Call
    """A short input, for experiments."""
    run: Callable[[Block], None]
    """Runs all the data through the block, once."""
    seed: int


@dataclass
class Work:
    """A block on its way through the stages."""

    block: Block
    layers: dict[str, Layer]
    formats: Mapping[str, Format]
    hessians: dict[str, Tensor] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    """What was done to each layer, for the report."""


def scale_for_awq(work: Work, wiring: Wiring, calibration: Calibration) -> None:
    original = work.block
    work.notes |= dict.fromkeys(work.hessians, "not scaled: nothing before it can absorb a scale")
    for fold in find_folds(original, wiring, calibration.probe, calibration.seed):
        names = [layer.name for layer in fold.consumers]
        if (hessian := work.hessians.get(names[0])) is None:
            continue
        scales, exponent = awq.best_scales(original, fold, hessian, work.formats)
        if exponent == 0:
            work.notes |= dict.fromkeys(names, "not scaled: no scaling beat none")
            continue
        work.block = fold.apply(work.block, scales)
        hessian.div_(scales).div_(scales[:, None])
        work.notes |= dict.fromkeys(names, f"scaled with exponent {exponent:g}, folded into {fold.producer}")


TRANSFORMS = {"awq": scale_for_awq}
ROUNDERS = {"nearest": round_nearest}


@torch.no_grad()
def calibrate(work: Work, transforms: Sequence[str], calibration: Calibration) -> None:
    wiring = trace_wiring(work.block, work.layers, calibration.probe)
    work.hessians = gather_hessians(work.block, wiring, work.formats, calibration.run)
    for layer in (layer for readers in wiring.readers for layer in readers):
        if layer.name in work.formats and layer.name not in work.hessians:
            work.notes[layer.name] = "rounded without data: the calibration data never reached it"
    for name in transforms:
        TRANSFORMS[name](work, wiring, calibration)


def round_layers(work: Work, rounding: str) -> Iterator[tuple[Layer, Quantized]]:
    for name, number in work.formats.items():
        layer = work.layers[name]
        if layer.weight_key in work.block.tensors:
            weight = layer.oriented(work.block.tensors[layer.weight_key]).detach()
            yield layer, ROUNDERS[rounding](weight, work.hessians.get(name), number)
