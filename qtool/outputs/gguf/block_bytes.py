"""The bytes of ggml's blocks. A matrix is uint8 [rows, bytes in a row]."""

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor

from qtool.numeric.blocks import Blocks, SignedBlocks
from qtool.numeric.format import Grid, Quantized


def row_bytes(format: Blocks, columns: int) -> int:
    width, size = GGML_QUANT_SIZES[GGMLQuantizationType[format.name]]
    return columns // width * size


def pack_blocks(quantized: Quantized) -> Tensor:
    format, rows = quantized.format, len(quantized.codes)
    assert isinstance(format, Blocks)
    codes = _mirrored(quantized.codes, format, quantized.grid).cpu().reshape(-1, format.block_width)
    grid = {name: part.cpu().reshape(len(codes), -1) for name, part in quantized.grid.items()}
    match format.name:
        case "Q4_0":
            fields = [_bytes(grid["scales"] * grid["signs"]), _stacked(codes, 4, 16)]
        case "Q4_1":
            fields = [_bytes(grid["scales"]), _bytes(-grid["minimums"]), _stacked(codes, 4, 16)]
        case "Q8_0":
            fields = [_bytes(grid["scales"] * grid["signs"]), codes - 127]
        case "Q4_K":
            # Of eight 6-bit counts, four are stored whole. The others have their top two bits above those.
            counts = torch.stack([grid["steps"], grid["minimum_steps"]], 1).to(torch.uint8)
            whole, split = counts[..., :4].flatten(1), counts[..., 4:].flatten(1)
            steps = [whole | split >> 4 << 6, _stacked(split & 15, 4, 4)]
            fields = [_bytes(grid["scales"]), _bytes(grid["minimums"]), *steps, _stacked(codes, 4, 32)]
        case _:
            steps = [_bytes((grid["steps"] * grid["signs"]).to(torch.int8))]
            fields = [_stacked(codes & 15, 4, 64), _stacked(codes >> 4, 2, 32), *steps, _bytes(grid["scales"])]
    return torch.cat(fields, 1).view(rows, -1)


def unpack_blocks(packed: Tensor, format: Blocks) -> Quantized:
    blocks = packed.reshape(-1, row_bytes(format, format.block_width))
    match format.name:
        case "Q4_0" | "Q8_0":
            scales = _halves(blocks[:, :2])
            grid = {"scales": scales.abs(), "signs": _signs(scales)}
            codes = _unstacked(blocks[:, 2:], 4, 16) if format.bits == 4 else blocks[:, 2:] + 127
        case "Q4_1":
            grid = {"scales": _halves(blocks[:, :2]), "minimums": -_halves(blocks[:, 2:4])}
            codes = _unstacked(blocks[:, 4:], 4, 16)
        case "Q4_K":
            scales, minimums, whole, split, nibbles = blocks.split([2, 2, 8, 4, 128], 1)
            parts = whole & 63, _unstacked(split, 4, 4) | whole >> 6 << 4
            counts = torch.cat([part.view(-1, 2, 4) for part in parts], 2).half()
            grid = {"scales": _halves(scales), "minimums": _halves(minimums)}
            grid |= {"steps": counts[:, 0], "minimum_steps": counts[:, 1]}
            codes = _unstacked(nibbles, 4, 32)
        case _:
            low, high, counts, scales = blocks.split([128, 64, 16, 2], 1)
            counts = counts.view(torch.int8).half()
            grid = {"scales": _halves(scales), "signs": _signs(counts), "steps": counts.abs()}
            codes = _unstacked(low, 4, 64) | _unstacked(high, 2, 32) << 4
    grid = {name: part.reshape(len(packed), -1) for name, part in grid.items()}
    return Quantized(format, _mirrored(codes.reshape(len(packed), -1), format, grid), grid)


def _mirrored(codes: Tensor, format: Blocks, grid: Grid) -> Tensor:
    """From codes that rise with the weight to the file's, or back."""
    if not isinstance(format, SignedBlocks):
        return codes
    groups = format.grouped(codes)
    return groups.where(grid["signs"][..., None] > 0, format.top - groups).flatten(1)


def _stacked(codes: Tensor, bits: int, run: int) -> Tensor:
    """Runs of codes laid over each other, the first in the lowest bits of `run` bytes."""
    layers = codes.reshape(len(codes), -1, 8 // bits, run).unbind(2)
    stacked = layers[0].clone()
    for place, layer in enumerate(layers[1:], 1):
        stacked |= layer << place * bits
    return stacked.flatten(1)


def _unstacked(stacked: Tensor, bits: int, run: int) -> Tensor:
    runs = stacked.reshape(len(stacked), -1, run)
    return torch.stack([runs >> shift & 2**bits - 1 for shift in range(0, 8, bits)], 2).flatten(1)


def _bytes(values: Tensor) -> Tensor:
    return values.contiguous().view(torch.uint8)


def _halves(pairs: Tensor) -> Tensor:
    return pairs.flatten().clone().view(torch.float16)[:, None]


def _signs(values: Tensor) -> Tensor:
    return torch.ones_like(values).copysign(values)
