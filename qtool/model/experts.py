"""Presents MoE experts as ordinary linear layers.

transformers keeps them in stacked 3-D parameters, behind one interface for all architectures. Here each experts module
gets a child module for every expert instead, so that the rest of qtool need not know of stacks.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

NO_EXPERT = -1


class Routing(NamedTuple):
    """The inputs of MoE experts, with a row for each token: hidden states, top-k expert indices and their weights."""

    hidden: Tensor
    choices: Tensor
    shares: Tensor


class Expert(nn.Module):
    def __init__(self, hidden: int, inner: int, *, gated: bool, bias: bool, dtype: torch.dtype) -> None:
        super().__init__()
        linear = partial(_meta_linear, bias=bias, dtype=dtype)
        self.gate_proj = linear(hidden, inner) if gated else None
        self.up_proj = linear(hidden, inner)
        self.down_proj = linear(inner, hidden)

    def forward(self, hidden: Tensor, experts_module: Any) -> Tensor:
        if self.gate_proj is None:
            return self.down_proj(experts_module.act_fn(self.up_proj(hidden)))
        both = torch.stack([self.gate_proj(hidden), self.up_proj(hidden)], -2 if experts_module.is_concatenated else -1)
        return self.down_proj(experts_module._apply_gate(both.flatten(-2)))


def _meta_linear(inputs: int, outputs: int, *, bias: bool, dtype: torch.dtype) -> nn.Linear:
    """Builds an `nn.Linear` on meta without its random init, which takes seconds for a large MoE's 30,000 layers."""
    layer = nn.Linear.__new__(nn.Linear)
    empty = partial(torch.empty, device="meta", dtype=dtype)
    nn.Module.__init__(layer)
    vars(layer).update(in_features=inputs, out_features=outputs)
    layer.register_parameter("weight", nn.Parameter(empty(outputs, inputs)))
    layer.register_parameter("bias", nn.Parameter(empty(outputs)) if bias else None)
    return layer


@dataclass(frozen=True)
class ExpertParameter:
    """Describes how one of transformers' stacked 3-D MoE parameters splits into per-expert tensors."""

    experts_module: str
    count: int
    members: tuple[str, ...]
    """The keys of the tensors in one expert's slice, such as ("gate_proj.weight", "up_proj.weight")."""
    transposed: bool = False
    interleaved: bool = False
    flat: bool = False
    """True if the parameter is 2-D, with the experts concatenated along its rows."""

    def key(self, expert: int, member: int) -> str:
        return f"{self.experts_module}.{expert}.{self.members[member]}"

    def cut(self, one_expert: Tensor, member: int) -> Tensor:
        rows = one_expert.T if self.transposed else one_expert
        parts = len(self.members)
        return (rows[member::parts] if self.interleaved else rows.chunk(parts)[member]).contiguous()


def add_experts(experts_module: Any, experts: list[Expert]) -> None:
    for index, expert in enumerate(experts):
        experts_module.add_module(str(index), expert)
    experts_module.routing = _stock_routing
    experts_module.forward = partial(_moe_forward, experts_module)


def routers(model: nn.Module, is_linear: Callable[[str], bool]) -> list[str]:
    """Returns the names of the MoE routers, and of the gates that weigh a shared expert."""
    found = []
    for name, module in model.named_modules():
        if "experts" in module._modules or "router" in module._modules:
            for inner, layer in module.named_modules():
                child = inner.partition(".")[0]
                is_candidate = child != "experts" and is_linear(f"{name}.{inner}")
                if is_candidate and (child in ("gate", "router") or len(layer.weight) == 1):
                    found.append(f"{name}.{inner}")
    return found


def mixes_plainly(experts_module: Any) -> bool:
    """True if an MoE module's output for a token is just the weighted sum of its experts' outputs."""
    return experts_module.routing is _stock_routing and not _normalises_outputs(experts_module)


def _normalises_outputs(experts_module: Any) -> bool:
    return getattr(experts_module, "has_post_expert_norm", False)


def _stock_routing(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Routing:
    return Routing(*(part.flatten(0, -2) for part in (hidden_states, top_k_index, top_k_weights)))


def _moe_forward(experts_module: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    hidden, choices, shares = experts_module.routing(hidden_states, *args, **kwargs)
    total = torch.zeros_like(hidden, dtype=torch.float32)
    chosen, places = choices.flatten().sort(stable=True)
    indices, counts = torch.stack([part.long() for part in chosen.unique_consecutive(return_counts=True)]).tolist()
    k = choices.shape[1]
    for index, tokens, slots in zip(indices, (places // k).split(counts), (places % k).split(counts), strict=True):
        if index == NO_EXPERT:
            continue
        output = experts_module.get_submodule(str(index))(hidden[tokens], experts_module)
        if _normalises_outputs(experts_module):
            output = experts_module._apply_post_expert_norm(output, choices[tokens, slots])
        total.index_add_(0, tokens, (output * shares[tokens, slots, None]).float())
    return total.to(hidden.dtype).view_as(hidden_states)
