"""Rules for what llama.cpp's converter can do to a model's tensors.

Matching by value accepts any arrangement of the source's rows. These rules refuse those that no converter makes.
"""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from qtool.model.structure.outline import Weights
from qtool.model.structure.skeleton import Skeleton
from qtool.outputs.gguf.purpose import SCORE_TENSOR
from qtool.outputs.gguf.reading import GgufModel
from qtool.outputs.gguf.template.rows import TensorMatch
from qtool.outputs.gguf.tensor_mapping import TensorMapping, parse_name

_WITH_REORDERED_ROWS = re.compile(r"attn_(q|k|gate|v_b)|ssm_|indexer\.")
"""Matches the roles whose rows a converter permutes: for RoPE, fused QKV, and linear attention's value heads."""
_WITH_REORDERED_COLUMNS = ("ssm_out",)
_TRANSPOSED = ("attn_k_b",)
_EMBEDDINGS = ("token_embd.weight", "output.weight")
_UNUSED_BUFFERS = re.compile(r"inv_freq|mask|tokens_per_expert|\.attn\.bias$")
_XIELU_KEY = re.compile(r"\.(?P<block>\d+)\.mlp\.act_fn\.(?P<name>alpha_n|alpha_p|beta|eps)$")


def wrongly_mapped(
    template: GgufModel,
    found: Mapping[str, TensorMatch],
    names: Mapping[str, str | None],
    described: Mapping[str, TensorMapping],
) -> list[str]:
    """Returns the keys of tensors stored as no converter would, given their likely `names` and qtool's own mappings."""
    faulty = []
    first_by_kind: dict[object, TensorMapping] = {}
    for key, (mapping, is_certain) in found.items():
        kind = re.sub(r"\.\d+\.", ".", key, count=1), mapping.shape
        reference = first_by_kind.setdefault(kind, mapping) if is_certain and mapping.block is not None else mapping
        own = described.get(key)
        is_described_alike = not (own and is_certain) or own.names != mapping.names or _same_layout(own, mapping)
        is_usual = _has_a_usual_form(mapping, is_certain) and _has_its_name(template, key, found[key], names[key])
        if not (is_usual and is_described_alike and _same_layout(reference, mapping)):
            faulty.append(key)
    return faulty


def may_be_left_out(key: str, skeleton: Skeleton, weights: Weights, template: GgufModel, *, embeds: bool) -> bool:
    """True if llama.cpp computes the model correctly from a file that has no tensor for this key."""
    if embeds and (key.startswith("pooler.") or key == f"{skeleton.output_embedding}.weight" == "lm_head.weight"):
        return True
    values = weights(key)
    if of_xielu := _XIELU_KEY.search(key):  # these are in the metadata
        stated = (template.value(f"xielu.{of_xielu['name']}") or [])[int(of_xielu["block"]) :]
        return bool(stated) and torch.allclose(values.float(), torch.tensor(stated[0]), rtol=1e-6, atol=0)
    if key not in skeleton.shapes and (not values.is_floating_point() or _UNUSED_BUFFERS.search(key)):
        return True
    return key.endswith("bias") and not values.any()


def is_taken_from_the_head(name: str, skeleton: Skeleton, weights: Weights, template: GgufModel) -> bool:
    """True if a tensor holds the LM head's rows for "yes" and "no", which the converter adds to Qwen3's rerankers."""
    tokens = template.value("tokenizer.ggml.tokens") or []
    if name != SCORE_TENSOR or not skeleton.output_embedding or not {"yes", "no"} <= set(tokens):
        return False
    held = template.whole_tensor(name)
    rows = weights(f"{skeleton.output_embedding}.weight")[[tokens.index("yes"), tokens.index("no")]]
    return torch.equal(held, rows.to(held.dtype))


def _has_a_usual_form(mapping: TensorMapping, is_certain: bool) -> bool:
    """True if a converter could make this reordering. It only reshapes and transposes, so the end rows stay put."""
    orders = [order for order in (mapping.row_order, mapping.column_order) if order is not None and is_certain]
    if any(order[0] != order.min() or order[-1] != order.max() for order in orders):
        return False
    roles = {parse_name(piece.name)[1]: piece for piece in mapping.pieces}
    return (
        (mapping.row_order is None or all(map(_WITH_REORDERED_ROWS.match, roles)))
        and (mapping.column_order is None or mapping.role in _WITH_REORDERED_COLUMNS)
        and all(role in _TRANSPOSED for role, piece in roles.items() if piece.is_transposed)
    )


def _has_its_name(template: GgufModel, key: str, match: TensorMatch, likely_name: str | None) -> bool:
    mapping, is_certain = match
    if mapping.expert is not None:
        side = key.split(".")[-2].removesuffix("_proj")
        piece = mapping.pieces[0]
        is_second_half = side == "up" and "gate_up" in mapping.role
        slot = mapping.expert * piece.tensor_shape[-2] + is_second_half * piece.rows
        return not is_certain or (side in mapping.role.split("_") and piece.start == slot)
    if mapping.block is None and likely_name in (*_EMBEDDINGS, "output_norm.weight"):
        return likely_name in mapping.names and set(mapping.names) <= {likely_name, *_EMBEDDINGS}
    if len(mapping.names) == 2 and all(parse_name(name)[1].startswith("ffn_") for name in mapping.names):
        return "gate" in mapping.names[0] and "up" in mapping.names[1]
    return likely_name not in template.tensors or likely_name in mapping.names


def _same_layout(one: TensorMapping, other: TensorMapping) -> bool:
    """True if two tensor mappings are equal except for their block number."""
    pieces = [[(parse_name(p.name)[1:], p.start, p.is_transposed) for p in each.pieces] for each in (one, other)]
    orders = ((one.row_order, other.row_order), (one.column_order, other.column_order))
    return pieces[0] == pieces[1] and all(_same_order(*pair) for pair in orders)


def _same_order(one: Tensor | None, other: Tensor | None) -> bool:
    given = [order for order in (one, other) if order is not None]
    return all(torch.equal(given[0], order if len(given) == 2 else order.sort().values) for order in given)
