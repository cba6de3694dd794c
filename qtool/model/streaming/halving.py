"""Halves micro-batches after an OOM: first into fewer windows, and then into shorter ones."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

_SHORTEST_WINDOW = 128

Piece = tuple[slice, slice]
"""A part of a micro-batch, as a slice of its windows and a slice of their tokens."""


def pieces(windows: int, length: int, halvings: int) -> list[Piece]:
    found = [(slice(0, windows), slice(0, length))]
    for _ in range(halvings):
        found = [half for piece in found for half in _halves(*piece)]
    return found


def halved(batches: Sequence[dict[str, Tensor]], halvings: int) -> list[dict[str, Tensor]]:
    return [part for batch in batches for part in cut_like(batch, batch, halvings)]


def shortest_piece(batch: dict[str, Tensor]) -> dict[str, Tensor]:
    return {"input_ids": batch["input_ids"][:1, :_SHORTEST_WINDOW]} if list(batch) == ["input_ids"] else batch


def cut_like(batch: dict[str, Tensor], value: Any, halvings: int) -> list[Any]:
    """Splits `value`, which was computed from `batch`, as the batch is halved. Only plain text is ever split."""
    if list(batch) != ["input_ids"]:
        return [value]
    windows, length = batch["input_ids"].shape
    cuts = (partial(_part_of, shape=(windows, length), piece=piece) for piece in pieces(windows, length, halvings))
    return [tree_map_only(Tensor, cut, value) for cut in cuts]


def _halves(windows: slice, tokens: slice) -> list[Piece]:
    if windows.stop - windows.start > 1:
        middle = (windows.start + windows.stop) // 2
        return [(slice(windows.start, middle), tokens), (slice(middle, windows.stop), tokens)]
    if tokens.stop - tokens.start >= 2 * _SHORTEST_WINDOW:
        middle = (tokens.start + tokens.stop) // 2
        return [(windows, slice(tokens.start, middle)), (windows, slice(middle, tokens.stop))]
    return [(windows, tokens)]


def _part_of(tensor: Tensor, shape: tuple[int, int], piece: Piece) -> Tensor:
    """Slices a tensor's window and token axes. Stacked streams come before them, and a KV cache has heads between."""
    first = next((dim for dim in range(tensor.dim() - 1) if tensor.shape[dim : dim + 2] == shape), None)
    if first is None and tensor.dim() == 4 and tensor.shape[::2] == shape:
        return tensor[piece[0], :, piece[1]].contiguous()
    return tensor if first is None else tensor[(*[slice(None)] * first, *piece)].contiguous()
