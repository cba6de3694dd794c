"""The bytes of ggml's blocks. A matrix is uint8 [rows, bytes in a row], or else 16-bit floats."""

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor

from qtool.numeric.blocks import SignedBlocks
from qtool.numeric.format import Format, Grid, Quantized
from qtool.numeric.ggml_types import GGML_TYPES
from qtool.numeric.halves import Halves
from qtool.numeric.table_blocks import TableBlocks
from qtool.outputs.gguf.block_fields import BlockCodec, Blocked, as_bytes, as_halves, signs_of, stacked, unstacked
from qtool.outputs.gguf.iquant_bytes import LATTICE_CODECS
from qtool.storage.checkpoint import Spec

_FP32_MANTISSA_BITS = 23


def matrix_spec(kind: str, rows: int, columns: int) -> Spec:
    if isinstance(format := GGML_TYPES[kind], Halves):
        return Spec(format.dtype, (rows, columns))
    width, size = GGML_QUANT_SIZES[GGMLQuantizationType[kind]]
    return Spec(torch.uint8, (rows, columns // width * size))


def pack_blocks(quantized: Quantized) -> Tensor:
    format = GGML_TYPES[quantized.format.name]
    if isinstance(format, Halves):
        return quantized.codes.view(format.dtype)
    width, _ = GGML_QUANT_SIZES[GGMLQuantizationType[format.name]]
    codes = _mirrored(quantized.codes, format, quantized.grid).cpu().reshape(-1, width)
    grid = {name: part.cpu().reshape(len(codes), -1) for name, part in quantized.grid.items()}
    return torch.cat(_CODECS[format.name].pack(codes, grid), 1).view(len(quantized.codes), -1)


def unpack_blocks(packed: Tensor, format: Format) -> Quantized:
    plain = GGML_TYPES[format.name]
    if isinstance(plain, Halves):
        return Quantized(format, packed.view(torch.int16), plain.fit(packed))
    _, size = GGML_QUANT_SIZES[GGMLQuantizationType[format.name]]
    codes, grid = _CODECS[format.name].unpack(packed.reshape(-1, size))
    grid = {name: part.reshape(len(packed), -1) for name, part in grid.items()}
    return Quantized(format, _mirrored(codes.reshape(len(packed), -1), plain, grid), grid)


def _mirrored(codes: Tensor, format: Format, grid: Grid) -> Tensor:
    """From codes that rise with the weight to the file's, or back."""
    if not isinstance(format, SignedBlocks) or isinstance(format, TableBlocks):
        return codes
    groups = format.grouped(codes)
    return groups.where(grid["signs"][..., None] > 0, format.top - groups).flatten(1)


def _short_blocks(bits: int, *, has_minimum: bool) -> BlockCodec:
    """32 weights after their own fp16 scale."""

    def pack(codes: Tensor, grid: Grid) -> list[Tensor]:
        head = [grid["scales"], -grid["minimums"]] if has_minimum else [grid["scales"] * grid["signs"]]
        fifth_bits = [stacked(codes >> 4, 1, 1)] if bits == 5 else []
        return [*map(as_bytes, head), *fifth_bits, codes - 127 if bits == 8 else stacked(codes & 15, 4, 16)]

    def unpack(blocks: Tensor) -> Blocked:
        scales = as_halves(blocks[:, :2])
        if has_minimum:
            grid = {"scales": scales, "minimums": -as_halves(blocks[:, 2:4])}
        else:
            grid = {"scales": scales.abs(), "signs": signs_of(scales)}
        codes = blocks[:, 2:] + 127 if bits == 8 else unstacked(blocks[:, -16:], 4, 16)
        return (codes | unstacked(blocks[:, -20:-16], 1, 1) << 4 if bits == 5 else codes), grid

    return BlockCodec(pack, unpack)


def _pack_q2_k(codes: Tensor, grid: Grid) -> list[Tensor]:
    counts = grid["steps"].to(torch.uint8) | grid["minimum_steps"].to(torch.uint8) << 4
    return [counts, stacked(codes, 2, 32), as_bytes(grid["scales"]), as_bytes(grid["minimums"])]


def _unpack_q2_k(blocks: Tensor) -> Blocked:
    counts, pairs, scales, minimums = blocks.split([16, 64, 2, 2], 1)
    steps = {"steps": (counts & 15).half(), "minimum_steps": (counts >> 4).half()}
    return unstacked(pairs, 2, 32), {"scales": as_halves(scales), "minimums": as_halves(minimums), **steps}


def _pack_q3_k(codes: Tensor, grid: Grid) -> list[Tensor]:
    counts = (grid["steps"] * grid["signs"] + 32).to(torch.uint8)
    steps = [stacked(counts & 15, 4, 8), stacked(counts >> 4, 2, 4)]
    return [stacked(codes >> 2, 1, 32), stacked(codes & 3, 2, 32), *steps, as_bytes(grid["scales"])]


def _unpack_q3_k(blocks: Tensor) -> Blocked:
    high, low, low_counts, high_counts, scales = blocks.split([32, 64, 8, 4, 2], 1)
    counts = (unstacked(low_counts, 4, 8) | unstacked(high_counts, 2, 4) << 4).half() - 32
    return unstacked(low, 2, 32) | unstacked(high, 1, 32) << 2, _signed_grid(scales, counts)


def _offset_superblocks(bits: int) -> BlockCodec:
    """Q4_K and Q5_K. Of eight 6-bit counts, four are stored whole. The others have their top two bits above those."""

    def pack(codes: Tensor, grid: Grid) -> list[Tensor]:
        counts = torch.stack([grid["steps"], grid["minimum_steps"]], 1).to(torch.uint8)
        whole = counts[..., :4].flatten(1)
        split = counts[..., 4:].flatten(1)
        steps = [whole | split >> 4 << 6, stacked(split & 15, 4, 4)]
        fifth_bits = [stacked(codes >> 4, 1, 32)] if bits == 5 else []
        return [as_bytes(grid["scales"]), as_bytes(grid["minimums"]), *steps, *fifth_bits, stacked(codes & 15, 4, 32)]

    def unpack(blocks: Tensor) -> Blocked:
        scales, minimums, whole, split, high, nibbles = blocks.split([2, 2, 8, 4, 32 * (bits - 4), 128], 1)
        parts = whole & 63, unstacked(split, 4, 4) | whole >> 6 << 4
        counts = torch.cat([part.view(-1, 2, 4) for part in parts], 2).half()
        grid = {"scales": as_halves(scales), "minimums": as_halves(minimums)}
        grid |= {"steps": counts[:, 0], "minimum_steps": counts[:, 1]}
        codes = unstacked(nibbles, 4, 32)
        return (codes | unstacked(high, 1, 32) << 4 if bits == 5 else codes), grid

    return BlockCodec(pack, unpack)


def _pack_q6_k(codes: Tensor, grid: Grid) -> list[Tensor]:
    counts = as_bytes((grid["steps"] * grid["signs"]).to(torch.int8))
    return [stacked(codes & 15, 4, 64), stacked(codes >> 4, 2, 32), counts, as_bytes(grid["scales"])]


def _unpack_q6_k(blocks: Tensor) -> Blocked:
    low, high, counts, scales = blocks.split([128, 64, 16, 2], 1)
    return unstacked(low, 4, 64) | unstacked(high, 2, 32) << 4, _signed_grid(scales, counts.view(torch.int8).half())


def _pack_iq4_xs(codes: Tensor, grid: Grid) -> list[Tensor]:
    counts = (grid["steps"] * grid["signs"] + 32).to(torch.uint8)
    return [as_bytes(grid["scales"]), stacked(counts >> 4, 2, 1), stacked(counts & 15, 4, 1), stacked(codes, 4, 16)]


def _unpack_iq4_xs(blocks: Tensor) -> Blocked:
    scales, high_counts, low_counts, nibbles = blocks.split([2, 2, 4, 128], 1)
    counts = (unstacked(low_counts, 4, 1) | unstacked(high_counts, 2, 1) << 4).half() - 32
    return unstacked(nibbles, 4, 16), _signed_grid(scales, counts)


def _pack_mxfp4(codes: Tensor, grid: Grid) -> list[Tensor]:
    """A power of two is stored as fp32 stores its exponent."""
    return [(grid["scales"].view(torch.int32) >> _FP32_MANTISSA_BITS).to(torch.uint8), stacked(codes, 4, 16)]


def _unpack_mxfp4(blocks: Tensor) -> Blocked:
    return unstacked(blocks[:, 1:], 4, 16), {"scales": (blocks[:, :1].int() << _FP32_MANTISSA_BITS).view(torch.float32)}


_CODECS = {
    "Q4_0": _short_blocks(4, has_minimum=False),
    "Q4_1": _short_blocks(4, has_minimum=True),
    "Q5_0": _short_blocks(5, has_minimum=False),
    "Q5_1": _short_blocks(5, has_minimum=True),
    "Q8_0": _short_blocks(8, has_minimum=False),
    "IQ4_NL": _short_blocks(4, has_minimum=False),
    "IQ4_XS": BlockCodec(_pack_iq4_xs, _unpack_iq4_xs),
    "Q2_K": BlockCodec(_pack_q2_k, _unpack_q2_k),
    "Q3_K": BlockCodec(_pack_q3_k, _unpack_q3_k),
    "Q4_K": _offset_superblocks(4),
    "Q5_K": _offset_superblocks(5),
    "Q6_K": BlockCodec(_pack_q6_k, _unpack_q6_k),
    "MXFP4": BlockCodec(_pack_mxfp4, _unpack_mxfp4),
    **LATTICE_CODECS,
}


def _signed_grid(scales: Tensor, counts: Tensor) -> Grid:
    return {"scales": as_halves(scales), "signs": signs_of(counts), "steps": counts.abs()}
