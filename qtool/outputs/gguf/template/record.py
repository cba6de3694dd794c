"""The places that matching found, as a folder's config keeps them: without the source, they cannot be found again."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from qtool.outputs.gguf.tensor_mapping import NEGATED_EXP, PLUS_ONE, Piece, TensorMapping, parts_of

_CHANGES = {"plus one": PLUS_ONE, "negated exp": NEGATED_EXP}


def recorded(places: Mapping[str, TensorMapping], stored: Mapping[str, str]) -> dict[str, Any]:
    """Orders of rows and columns repeat from block to block, so each is kept once."""
    orders: dict[tuple[int, ...], int] = {}

    def number(order: Tensor | None) -> int | None:
        return None if order is None else orders.setdefault(tuple(order.tolist()), len(orders))

    entries: dict[str, dict[str, Any]] = {}
    for key, place in places.items():
        optional = {
            "stored": None if stored[key] == key else stored[key],
            "rows": number(place.row_order),
            "columns": number(place.column_order),
            "change": next((name for name, change in _CHANGES.items() if change is place.change), None),
            "conv1d": place.is_conv1d or None,
        }
        entries[key] = {"shape": place.shape, "pieces": place.pieces}
        entries[key] |= {name: value for name, value in optional.items() if value is not None}
    return {"places": entries, "orders": [" ".join(map(str, order)) for order in orders]}


def restored(record: Mapping[str, Any]) -> tuple[dict[str, TensorMapping], dict[str, str]]:
    """The places and the stored names, by the model's keys."""
    orders = [torch.tensor([int(word) for word in order.split()]) for order in record["orders"]]
    places = {}
    stored = {}
    for key, entry in record["places"].items():
        pieces = tuple(Piece(name, tuple(shape), *rest) for name, shape, *rest in entry["pieces"])
        rows, columns = (orders[entry[side]] if side in entry else None for side in ("rows", "columns"))
        stored[key] = entry.get("stored", key)
        places[key] = TensorMapping(
            *parts_of(pieces[0].name),
            tuple(entry["shape"]),
            row_order=rows,
            column_order=columns,
            change=_CHANGES[entry["change"]] if "change" in entry else None,
            stated_pieces=pieces,
            is_conv1d=entry.get("conv1d", False),
        )
    return places, stored
