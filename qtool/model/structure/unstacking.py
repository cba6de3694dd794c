"""Splits stacked MoE parameters into per-expert layers, with special cases for Llama 4, DBRX and JetMoE."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qtool.model.experts import NO_EXPERT, Expert, ExpertParameter, Routing, add_experts

_INTERFACE = ("has_gate", "has_bias", "is_transposed", "is_concatenated")


def unstack_experts(model: nn.Module) -> dict[str, ExpertParameter]:
    """Splits the MoE experts of a model on meta, in place. Returns the stacked parameters it removed, by key."""
    stacks: dict[str, ExpertParameter] = {}
    for name, module in list(model.named_modules()):
        if _has_stock_experts(module):
            stacks |= _unstack_stock_experts(name, module)
        elif type(module).__module__.startswith("transformers.") and type(module).__name__ in _SPECIAL_CASES:
            stacks |= _SPECIAL_CASES[type(module).__name__](name, module)
    return stacks


def _has_stock_experts(module: Any) -> bool:
    own = {key: parameter.shape for key, parameter in module.named_parameters(recurse=False)}
    if not all(hasattr(module, flag) for flag in _INTERFACE) or len(own.get("down_proj", ())) != 3:
        return False
    up = own.get("gate_up_proj" if module.has_gate else "up_proj")
    return bool(up and up[0] == own["down_proj"][0])


def _unstack_stock_experts(name: str, experts: Any) -> dict[str, ExpertParameter]:
    stacks = {}
    down = experts.down_proj.mT if experts.is_transposed else experts.down_proj
    count, hidden, inner = down.shape
    inward = {"gate_up_proj": ("gate_proj", "up_proj")} if experts.has_gate else {"up_proj": ("up_proj",)}
    suffixes = {"weight": "", "bias": "_bias"} if experts.has_bias else {"weight": ""}
    for stacked, layers in {**inward, "down_proj": ("down_proj",)}.items():
        for kind, suffix in suffixes.items():
            members = tuple(f"{layer}.{kind}" for layer in layers)
            transposed = experts.is_transposed and kind == "weight"
            stack = ExpertParameter(name, count, members, transposed, interleaved=not experts.is_concatenated)
            stacks[f"{name}.{stacked}{suffix}"] = stack
            delattr(experts, stacked + suffix)
    expert = partial(Expert, hidden, inner, gated=experts.has_gate, bias=experts.has_bias, dtype=down.dtype)
    add_experts(experts, [expert() for _ in range(count)])
    return stacks


def _llama4(name: str, experts: Any) -> dict[str, ExpertParameter]:
    experts.has_gate = True
    experts.has_bias = False
    experts.is_transposed = True
    experts.is_concatenated = True
    experts._apply_gate = partial(_gated, experts.act_fn)
    stacks = _unstack_stock_experts(name, experts)
    experts.routing = partial(_llama4_routing, experts.num_experts)
    return stacks


def _llama4_routing(count: int, hidden_states: Tensor) -> Routing:
    """Recovers Llama 4's routing. It gives every expert every token, scaled by a weight that is mostly zero."""
    owners = torch.arange(count, device=hidden_states.device).repeat_interleave(len(hidden_states) // count)
    choices = owners.where(hidden_states.any(-1), NO_EXPERT)[:, None]
    return Routing(hidden_states, choices, hidden_states.new_ones(choices.shape))


def _dbrx(name: str, experts: Any) -> dict[str, ExpertParameter]:
    count = experts.num_experts
    matrices = experts.mlp
    all_rows, hidden = matrices.w1.shape
    dtype = matrices.w1.dtype
    experts.is_concatenated = True
    experts._apply_gate = partial(_gated, matrices.activation_fn)
    del matrices.w1, matrices.v1, matrices.w2
    add_experts(experts, [Expert(hidden, all_rows // count, gated=True, bias=False, dtype=dtype) for _ in range(count)])
    layers = {"w1": "gate_proj", "v1": "up_proj", "w2": "down_proj"}
    return {
        f"{name}.mlp.{matrix}": ExpertParameter(name, count, (f"{layer}.weight",), transposed=matrix == "w2", flat=True)
        for matrix, layer in layers.items()
    }


def _jetmoe(name: str, experts: Any) -> dict[str, ExpertParameter]:
    """Splits a JetMoE module, which holds one layer of every expert, into plain linear layers."""
    count, outputs, inputs = experts.weight.shape
    dtype = experts.weight.dtype
    del experts.weight
    for index in range(count):
        experts.add_module(str(index), nn.Linear(inputs, outputs, bias=False, device="meta", dtype=dtype))
    experts.forward = partial(_jetmoe_forward, experts)
    return {f"{name}.weight": ExpertParameter(name, count, ("weight",))}


def _jetmoe_forward(experts: nn.Module, inputs: Tensor, expert_size: list[int]) -> Tensor:
    return torch.cat([layer(rows) for layer, rows in zip(experts.children(), inputs.split(expert_size), strict=True)])


def _gated(activation: Callable[[Tensor], Tensor], gate_and_up: Tensor) -> Tensor:
    gate, up = gate_and_up.chunk(2, -1)
    return activation(gate) * up


_SPECIAL_CASES = {"Llama4TextExperts": _llama4, "DbrxExperts": _dbrx, "JetMoeParallelExperts": _jetmoe}
