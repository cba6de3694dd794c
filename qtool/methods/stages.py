"""A recipe's stages, run on one block: transforms that keep its function, then rounding."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from qtool.methods import awq
from qtool.methods.hessians import gather_hessians
from qtool.methods.nearest import round_nearest
from qtool.model.block import Block, Call
from qtool.model.folds import find_folds, same_function
from qtool.model.layers import Layer
from qtool.model.trace import Wiring, trace_wiring
from qtool.numeric.format import Format, Quantized

UNREACHED = "rounded without data, since the calibration data never reached it"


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
    rescaled: bool = False
    """Whether channels inside the block now differ from the float model's by a gain."""


def scale_for_awq(work: Work, wiring: Wiring, calibration: Calibration) -> None:
    work.notes |= dict.fromkeys(work.hessians, "not scaled: nothing before it can absorb a scale")
    scaled, applied = work.block, []
    for fold in find_folds(work.block, wiring, calibration.probe, calibration.seed):
        names = [layer.name for layer in fold.consumers]
        if (hessian := work.hessians.get(names[0])) is not None:
            scales, exponent = awq.best_scales(work.block, fold, hessian, work.formats)
            work.notes |= dict.fromkeys(names, "not scaled: no scaling beat none")
            if exponent:
                scaled = fold.apply(scaled, scales)
                applied.append((names, scales, f"scaled with exponent {exponent:g}, folded into {fold.producer}"))
    # The real scales reach further than the experiment's, and may meet a clamp that it did not.
    holds = bool(applied) and same_function(work.block, scaled, calibration.probe)
    for names, scales, note in applied:
        work.notes |= dict.fromkeys(names, note if holds else "not scaled: it would have changed the output")
        if holds:
            work.hessians[names[0]].div_(scales).div_(scales[:, None])
    if holds:
        work.block, work.rescaled = scaled, True


TRANSFORMS = {"awq": scale_for_awq}
ROUNDERS = {"nearest": round_nearest}


@torch.no_grad()
def calibrate(work: Work, transforms: Sequence[str], calibration: Calibration) -> None:
    wiring = trace_wiring(work.block, work.layers, calibration.probe)
    work.hessians = gather_hessians(work.block, wiring, work.formats, calibration.run)
    for layer in (layer for readers in wiring.readers for layer in readers):
        if layer.name in work.formats and layer.name not in work.hessians:
            work.notes[layer.name] = UNREACHED
    for name in transforms:
        TRANSFORMS[name](work, wiring, calibration)


def round_layers(work: Work, rounding: str) -> Iterator[tuple[Layer, Quantized]]:
    for name, number in work.formats.items():
        layer = work.layers[name]
        if layer.weight_key in work.block.tensors:
            weight = layer.oriented(work.block.tensors[layer.weight_key]).detach()
            yield layer, ROUNDERS[rounding](weight, work.hessians.get(name), number)
