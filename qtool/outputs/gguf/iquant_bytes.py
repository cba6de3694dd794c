"""Packs and unpacks ggml's i-quant blocks, which store each run of weights as a codebook index and signs."""

from functools import cache

import torch
from torch import Tensor

from qtool.numeric.format import Grid
from qtool.numeric.ggml_types import IQ1_M, IQ1_S, IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS
from qtool.numeric.lattice import RUN, Signs
from qtool.numeric.lattice_blocks import LatticeBlocks
from qtool.outputs.gguf.block_fields import BlockCodec, Unpacked, as_bytes, as_halves, pack_bits, unpack_bits


def _pack_iq2_xxs(codes: Tensor, grid: Grid) -> list[Tensor]:
    indices, signs = _entries(IQ2_XXS, codes)
    groups = torch.cat([_low_bytes(indices).view(-1, 4), _signs_and_count(signs, grid).view(-1, 4)], 1)
    return [as_bytes(grid["scales"]), groups.view(len(codes), -1)]


def _unpack_iq2_xxs(blocks: Tensor) -> Unpacked:
    indices, words = (part.flatten(1) for part in blocks[:, 2:].unflatten(1, (-1, 2, 4)).unbind(2))
    signs, counts = _from_signs_and_count(words)
    return _codes(IQ2_XXS, indices, signs), _grid(blocks, counts)


def _pack_iq2_xs(codes: Tensor, grid: Grid) -> list[Tensor]:
    indices, signs = _entries(IQ2_XS, codes)
    runs = (indices | (signs & 127) << 9).to(torch.int16)
    return [as_bytes(grid["scales"]), as_bytes(runs), pack_bits(_counts(grid), 4, 1)]


def _unpack_iq2_xs(blocks: Tensor) -> Unpacked:
    runs = _words(blocks[:, 2:66], torch.int16)
    return _codes(IQ2_XS, runs & 511, runs >> 9 & 127), _grid(blocks, unpack_bits(blocks[:, 66:], 4, 1))


def _free_signs(format: LatticeBlocks) -> BlockCodec:
    """Returns the codec of IQ2_S or IQ3_S. The indices' high bits follow the signs in IQ2_S, and precede in IQ3_S."""
    count, high_bits = (64, 1) if format is IQ3_S else (32, 2)

    def pack(codes: Tensor, grid: Grid) -> list[Tensor]:
        indices, signs = _entries(format, codes)
        middle = [_low_bytes(signs), pack_bits(_low_bytes(indices >> 8), high_bits, 1)]
        middle = middle[::-1] if format is IQ3_S else middle
        return [as_bytes(grid["scales"]), _low_bytes(indices), *middle, pack_bits(_counts(grid), 4, 1)]

    def unpack(blocks: Tensor) -> Unpacked:
        low, middle, counts = blocks[:, 2:].tensor_split([count, count + 40], 1)
        high, signs = middle.split([8, 32], 1) if format is IQ3_S else middle.split([32, 8], 1)[::-1]
        indices = low.int() | unpack_bits(high, high_bits, 1).int() << 8
        return _codes(format, indices, signs), _grid(blocks, unpack_bits(counts, 4, 1))

    return BlockCodec(pack, unpack)


def _pack_iq3_xxs(codes: Tensor, grid: Grid) -> list[Tensor]:
    indices, signs = _entries(IQ3_XXS, codes)
    return [as_bytes(grid["scales"]), _low_bytes(indices), _signs_and_count(signs, grid)]


def _unpack_iq3_xxs(blocks: Tensor) -> Unpacked:
    signs, counts = _from_signs_and_count(blocks[:, 66:])
    return _codes(IQ3_XXS, blocks[:, 2:66], signs), _grid(blocks, counts)


def _pack_iq1_s(codes: Tensor, grid: Grid) -> list[Tensor]:
    indices, _ = _entries(IQ1_S, codes)
    groups = _join_fours(indices >> 8, 3) | _counts(grid).int() << 12 | (grid["signs"] < 0).int() << 15
    return [as_bytes(grid["scales"]), _low_bytes(indices), as_bytes(groups.to(torch.int16))]


def _unpack_iq1_s(blocks: Tensor) -> Unpacked:
    groups = _words(blocks[:, 34:], torch.int16)
    indices = blocks[:, 2:34].int() | _split_fours(groups, 3) << 8
    return _codes(IQ1_S, indices), _grid(blocks, groups >> 12 & 7) | {"signs": 1 - 2 * (groups < 0).half()}


def _pack_iq1_m(codes: Tensor, grid: Grid) -> list[Tensor]:
    """Packs IQ1_M. An index's top bit is the run's shift; the block's scale fills the scale words' top nibbles."""
    indices, _ = _entries(IQ1_M, codes)
    words = _join_fours(_counts(grid).int(), 3) | unpack_bits(as_bytes(grid["scales"]), 4, 1).int() << 12
    return [_low_bytes(indices), pack_bits(_low_bytes(indices >> 8), 4, 1), as_bytes(words.to(torch.int16))]


def _unpack_iq1_m(blocks: Tensor) -> Unpacked:
    words = _words(blocks[:, 48:], torch.int16)
    indices = blocks[:, :32].int() | unpack_bits(blocks[:, 32:48], 4, 1).int() << 8
    return _codes(IQ1_M, indices), _grid(pack_bits(_low_bytes(words >> 12 & 15), 4, 1), _split_fours(words, 3))


IQUANT_CODECS = {
    "IQ1_S": BlockCodec(_pack_iq1_s, _unpack_iq1_s),
    "IQ1_M": BlockCodec(_pack_iq1_m, _unpack_iq1_m),
    "IQ2_XXS": BlockCodec(_pack_iq2_xxs, _unpack_iq2_xxs),
    "IQ2_XS": BlockCodec(_pack_iq2_xs, _unpack_iq2_xs),
    "IQ2_S": _free_signs(IQ2_S),
    "IQ3_XXS": BlockCodec(_pack_iq3_xxs, _unpack_iq3_xxs),
    "IQ3_S": _free_signs(IQ3_S),
}


def _entries(format: LatticeBlocks, codes: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the codebook index of each run of codes, and a bit mask of its negative weights."""
    is_negative = codes <= format.top // 2
    if format.signs != Signs.NONE:
        codes = codes.where(~is_negative, format.top - codes)
    keys, order = _keys(format, _entry_codes(format).to(codes.device)).sort()
    wanted = _keys(format, codes.unflatten(1, (-1, _entry_codes(format).shape[1])))
    positions = torch.searchsorted(keys, wanted).clamp_(max=len(keys) - 1)
    is_odd = is_negative.unflatten(1, (-1, RUN)).sum(-1) % 2 == 1
    assert torch.equal(keys[positions], wanted) and not (format.signs == Signs.EVEN and is_odd.any()), "not in codebook"
    return order[positions].int(), pack_bits(is_negative.to(torch.uint8), 1, 1).int()


def _codes(format: LatticeBlocks, indices: Tensor, signs: Tensor | None = None) -> Tensor:
    codes = _entry_codes(format).to(indices.device)[indices.int()].flatten(1)
    if signs is None:
        return codes
    is_negative = unpack_bits(_low_bytes(signs), 1, 1).unflatten(1, (-1, RUN))
    if format.signs == Signs.EVEN:
        is_negative[..., -1] = is_negative.sum(-1) % 2
    return codes.where(is_negative.flatten(1) == 0, format.top - codes)


@cache
def _entry_codes(format: LatticeBlocks) -> Tensor:
    return torch.searchsorted(format.sorted_levels, format.table).to(torch.uint8)


def _keys(format: LatticeBlocks, entries: Tensor) -> Tensor:
    shifts = torch.arange(entries.shape[-1], dtype=torch.int32, device=entries.device) * format.code_bits
    return (entries.int() << shifts).sum(-1, dtype=torch.int32)


def _signs_and_count(signs: Tensor, grid: Grid) -> Tensor:
    """Packs a 32-bit word for each group: seven sign bits for each of its four runs, and its scale in the top bits."""
    return as_bytes(_join_fours(signs & 127, 7) | _counts(grid).int() << 28)


def _from_signs_and_count(packed: Tensor) -> tuple[Tensor, Tensor]:
    words = _words(packed, torch.int32)
    return _split_fours(words, 7), words >> 28 & 15


def _join_fours(values: Tensor, bits: int) -> Tensor:
    """Packs every four values into one word, with the first in the lowest bits."""
    shifts = torch.arange(4, dtype=torch.int32, device=values.device) * bits
    return (values.unflatten(1, (-1, 4)) << shifts).sum(-1, dtype=torch.int32)


def _split_fours(words: Tensor, bits: int) -> Tensor:
    return torch.stack([words >> index * bits & 2**bits - 1 for index in range(4)], 2).flatten(1)


def _words(packed: Tensor, dtype: torch.dtype) -> Tensor:
    return packed.flatten().clone().view(dtype).view(len(packed), -1).int()


def _low_bytes(values: Tensor) -> Tensor:
    return (values & 255).to(torch.uint8)


def _counts(grid: Grid) -> Tensor:
    return grid["steps"].to(torch.uint8) >> 1


def _grid(blocks: Tensor, counts: Tensor) -> Grid:
    """Returns the block scales, read from each block's first two bytes, and the groups' odd multipliers."""
    return {"scales": as_halves(blocks[:, :2]), "steps": 2 * counts.half() + 1}
