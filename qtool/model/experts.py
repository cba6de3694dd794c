"""Experts as ordinary linear layers.

transformers keeps a mixture's experts in stacked 3-D parameters, behind one interface for all architectures. Here
each such bank gets a child module for every expert instead, so that the rest of qtool need not know of stacks.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

_INTERFACE = ("has_gate", "has_bias", "is_transposed", "is_concatenated")


class Expert(nn.Module):
    def __init__(self, hidden: int, inner: int, *, gated: bool, bias: bool, dtype: torch.dtype) -> None:
        super().__init__()
        linear = partial(nn.Linear, bias=bias, device="meta", dtype=dtype)
        self.gate_proj = linear(hidden, inner) if gated else None
        self.up_proj, self.down_proj = linear(hidden, inner), linear(inner, hidden)

    def forward(self, hidden: Tensor, bank: Any) -> Tensor:
        if self.gate_proj is None:
            return self.down_proj(bank.act_fn(self.up_proj(hidden)))
        both = torch.stack([self.gate_proj(hidden), self.up_proj(hidden)], -2 if bank.is_concatenated else -1)
        return self.down_proj(bank._apply_gate(both.flatten(-2)))


@dataclass(frozen=True)
class Stack:
    """One of a bank's 3-D parameters, as transformers has it."""

    bank: str
    count: int
    members: tuple[str, ...]
    """What one expert's slice holds, by the keys within an `Expert`."""
    transposed: bool
    interleaved: bool

    def key(self, expert: int, member: int) -> str:
        return f"{self.bank}.{expert}.{self.members[member]}"

    def cut(self, one_expert: Tensor, member: int) -> Tensor:
        rows, parts = one_expert.T if self.transposed else one_expert, len(self.members)
        return (rows[member::parts] if self.interleaved else rows.chunk(parts)[member]).contiguous()


def unstack_experts(model: nn.Module) -> dict[str, Stack]:
    """Changes a model whose parameters are on meta. Returns the parameters that it took away, by their keys."""
    stacks = {}
    for name, bank in list(_stock_banks(model)):
        down = bank.down_proj.mT if bank.is_transposed else bank.down_proj
        (count, hidden, inner), up = down.shape, "gate_up_proj" if bank.has_gate else "up_proj"
        for stacked, layers in ((up, ("gate_proj", "up_proj")[not bank.has_gate :]), ("down_proj", ("down_proj",))):
            for suffix, kind in (("", "weight"), ("_bias", "bias"))[: 1 + bank.has_bias]:
                members, transposed = tuple(f"{layer}.{kind}" for layer in layers), bank.is_transposed and not suffix
                stacks[f"{name}.{stacked}{suffix}"] = Stack(name, count, members, transposed, not bank.is_concatenated)
                delattr(bank, stacked + suffix)
        for index in range(count):
            expert = Expert(hidden, inner, gated=bank.has_gate, bias=bank.has_bias, dtype=down.dtype)
            bank.add_module(str(index), expert)
        bank.forward = partial(_mix, bank)
    return stacks


def routers(model: nn.Module, is_linear: Callable[[str], bool]) -> list[str]:
    """The linear layers beside some experts that choose among them, or that weigh a shared one."""
    found = []
    for name, module in model.named_modules():
        if "experts" in module._modules:
            for inner, layer in module.named_modules():
                child = inner.partition(".")[0]
                is_candidate = child != "experts" and is_linear(f"{name}.{inner}")
                if is_candidate and (child in ("gate", "router") or len(layer.weight) == 1):
                    found.append(f"{name}.{inner}")
    return found


def _stock_banks(model: nn.Module) -> Iterator[tuple[str, Any]]:
    for name, module in model.named_modules():
        own = {key: parameter.shape for key, parameter in module.named_parameters(recurse=False)}
        if all(hasattr(module, flag) for flag in _INTERFACE) and len(own.get("down_proj", ())) == 3:
            up = own.get("gate_up_proj" if module.has_gate else "up_proj")
            if up and up[0] == own["down_proj"][0]:
                yield name, module


def _mix(bank: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    total = torch.zeros_like(hidden_states, dtype=torch.float32)
    for index in top_k_index.unique().tolist():
        tokens, slots = torch.where(top_k_index == index)
        output = bank.get_submodule(str(index))(hidden_states[tokens], bank)
        if getattr(bank, "has_post_expert_norm", False):
            output = bank._apply_post_expert_norm(output, top_k_index[tokens, slots])
        total.index_add_(0, tokens, (output * top_k_weights[tokens, slots, None]).float())
    return total.to(hidden_states.dtype)
