"""Saves a template's tensor mappings in the config and restores them, since matching again would need the source."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from qtool.outputs.gguf.tensor_mapping import NEGATED_EXP, PLUS_ONE, Piece, TensorMapping, parse_name

_CHANGES = {"plus one": PLUS_ONE, "negated exp": NEGATED_EXP}


def recorded(mappings: Mapping[str, TensorMapping], stored: Mapping[str, str]) -> dict[str, Any]:
    """Returns tensor mappings as JSON for the config. Each permutation is stored once, since blocks repeat them."""
    orders: dict[tuple[int, ...], int] = {}

    def number(order: Tensor | None) -> int | None:
        return None if order is None else orders.setdefault(tuple(order.tolist()), len(orders))

    entries: dict[str, dict[str, Any]] = {}
    for key, mapping in mappings.items():
        optional = {
            "stored": None if stored[key] == key else stored[key],
            "rows": number(mapping.row_order),
            "columns": number(mapping.column_order),
            "change": next((name for name, change in _CHANGES.items() if change is mapping.change), None),
            "conv1d": mapping.is_conv1d or None,
        }
        entries[key] = {"shape": mapping.shape, "pieces": mapping.pieces}
        entries[key] |= {name: value for name, value in optional.items() if value is not None}
    return {"places": entries, "orders": [" ".join(map(str, order)) for order in orders]}


def restored(record: Mapping[str, Any]) -> tuple[dict[str, TensorMapping], dict[str, str]]:
    """Returns the tensor mappings and the stored names from a config's record, both by the model's keys."""
    orders = [torch.tensor([int(word) for word in order.split()]) for order in record["orders"]]
    mappings = {}
    stored = {}
    for key, entry in record["places"].items():
        pieces = tuple(Piece(name, tuple(shape), *rest) for name, shape, *rest in entry["pieces"])
        rows, columns = (orders[entry[side]] if side in entry else None for side in ("rows", "columns"))
        stored[key] = entry.get("stored", key)
        mappings[key] = TensorMapping(
            *parse_name(pieces[0].name),
            tuple(entry["shape"]),
            row_order=rows,
            column_order=columns,
            change=_CHANGES[entry["change"]] if "change" in entry else None,
            stated_pieces=pieces,
            is_conv1d=entry.get("conv1d", False),
        )
    return mappings, stored
