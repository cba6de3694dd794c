"""What llama.cpp's converter really does to a model's tensors.

Matching by values accepts any arrangement of the source's rows. These rules refuse those that no converter makes.
"""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from qtool.model.structure.outline import Weights
from qtool.model.structure.skeleton import Skeleton
from qtool.outputs.gguf.reading import GgufModel
from qtool.outputs.gguf.template.rows import Found
from qtool.outputs.gguf.tensor_mapping import TensorMapping, parts_of

_WITH_REORDERED_ROWS = re.compile(r"attn_(q|k|gate|v_b)|ssm_|indexer\.")
"""For rotary pairs, for fused q, k and v that go head by head, and for linear attention's value heads."""
_WITH_REORDERED_COLUMNS = ("ssm_out",)
_TRANSPOSED = ("attn_k_b",)
_TABLES = ("token_embd.weight", "output.weight")
_UNUSED_BUFFERS = re.compile(r"inv_freq|mask|tokens_per_expert|\.attn\.bias$")
_OF_XIELU = re.compile(r"\.(?P<block>\d+)\.mlp\.act_fn\.(?P<name>alpha_n|alpha_p|beta|eps)$")


def misplaced(
    template: GgufModel,
    found: Mapping[str, Found],
    likely_names: Mapping[str, str | None],
    described: Mapping[str, TensorMapping],
) -> list[str]:
    """Returns the keys of the tensors that lie where no converter puts them. `described` has qtool's own places."""
    faulty = []
    first_of_its_kind: dict[object, TensorMapping] = {}
    for key, (place, is_certain) in found.items():
        kind = re.sub(r"\.\d+\.", ".", key, count=1), place.shape
        reference = first_of_its_kind.setdefault(kind, place) if is_certain and place.block is not None else place
        own = described.get(key)
        is_described_alike = not (is_certain and own and own.names == place.names) or _lie_alike(own, place)
        is_usual = _has_a_usual_form(place, is_certain) and _has_its_name(
            template, key, place, likely_names[key], is_certain
        )
        if not (is_usual and is_described_alike and _lie_alike(reference, place)):
            faulty.append(key)
    return faulty


def may_be_left_out(key: str, skeleton: Skeleton, weights: Weights, template: GgufModel, *, embeds: bool) -> bool:
    """Whether llama.cpp computes the model rightly from a file that has no tensor for this key."""
    if embeds and (key.startswith("pooler.") or key == f"{skeleton.output_table}.weight" == "lm_head.weight"):
        return True
    values = weights(key)
    if of_xielu := _OF_XIELU.search(key):  # these are in the metadata
        stated = (template.value(f"xielu.{of_xielu['name']}") or [])[int(of_xielu["block"]) :]
        return bool(stated) and torch.allclose(values.float(), torch.tensor(stated[0]), rtol=1e-6, atol=0)
    if key not in skeleton.shapes and (not values.is_floating_point() or _UNUSED_BUFFERS.search(key)):
        return True
    return key.endswith("bias") and not values.any()


def is_taken_from_the_head(template: GgufModel, name: str, skeleton: Skeleton, weights: Weights) -> bool:
    """Whether a tensor is the rows of the head for "yes" and "no", which the converter gives Qwen3's rerankers."""
    tokens = template.value("tokenizer.ggml.tokens") or []
    if name != "cls.output.weight" or not skeleton.output_table or not {"yes", "no"} <= set(tokens):
        return False
    held = template.whole_tensor(name)
    rows = weights(f"{skeleton.output_table}.weight")[[tokens.index("yes"), tokens.index("no")]]
    return torch.equal(held, rows.to(held.dtype))


def _has_a_usual_form(place: TensorMapping, is_certain: bool) -> bool:
    """A converter reorders by reshaping and transposing, which leaves the first and the last row in place."""
    orders = [order for order in (place.row_order, place.column_order) if order is not None and is_certain]
    if any(order[0] != order.min() or order[-1] != order.max() for order in orders):
        return False
    roles = {parts_of(piece.name)[1]: piece for piece in place.pieces}
    return (
        (place.row_order is None or all(map(_WITH_REORDERED_ROWS.match, roles)))
        and (place.column_order is None or place.role in _WITH_REORDERED_COLUMNS)
        and all(role in _TRANSPOSED for role, piece in roles.items() if piece.is_transposed)
    )


def _has_its_name(
    template: GgufModel, key: str, place: TensorMapping, likely_name: str | None, is_certain: bool
) -> bool:
    if place.expert is not None:
        side = key.split(".")[-2].removesuffix("_proj")
        piece = place.pieces[0]
        is_second_half = side == "up" and "gate_up" in place.role
        slot = place.expert * piece.tensor_shape[-2] + is_second_half * piece.rows
        return not is_certain or (side in place.role.split("_") and piece.start == slot)
    if place.block is None and likely_name in (*_TABLES, "output_norm.weight"):
        return likely_name in place.names and set(place.names) <= {likely_name, *_TABLES}
    if len(place.names) == 2 and all(parts_of(name)[1].startswith("ffn_") for name in place.names):
        return "gate" in place.names[0] and "up" in place.names[1]
    return likely_name not in template.tensors or likely_name in place.names


def _lie_alike(one: TensorMapping | None, other: TensorMapping) -> bool:
    """Whether two places are the same but for their block."""

    def outline(place: TensorMapping) -> list[Any]:
        return [(parts_of(piece.name)[1:], piece.start, piece.is_transposed) for piece in place.pieces]

    assert one
    orders = ((one.row_order, other.row_order), (one.column_order, other.column_order))
    return outline(one) == outline(other) and all(_are_one_order(*pair) for pair in orders)


def _are_one_order(one: Tensor | None, other: Tensor | None) -> bool:
    given = [order for order in (one, other) if order is not None]
    return all(torch.equal(given[0], order if len(given) == 2 else order.sort().values) for order in given)
