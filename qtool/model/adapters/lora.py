"""Applies a PEFT adapter (LoRA, DoRA, trainable tokens, saved modules) to a model's tensors."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from qtool.storage.adapter import Adapter

_PREFIX = "base_model.model."
_ROLES = {
    "lora_A.weight": "down",
    "lora_B.weight": "up",
    "lora_B.bias": "bias",
    "lora_embedding_A": "embedding down",
    "lora_embedding_B": "embedding up",
    "lora_magnitude_vector": "magnitude",
    "lora_magnitude_vector.weight": "magnitude",
    "token_adapter.trainable_tokens_delta": "tokens",
}
_WRAPPERS = re.compile(r"\.(token_adapter|base_layer|modules_to_save)(?=\.)")


@dataclass
class WeightUpdate:
    """An adapter's change to one tensor. `parts` maps roles to its tensors; the role "whole" replaces the base."""

    adapter: Adapter
    module: str
    parts: dict[str, str] = field(default_factory=dict)

    def shape(self, role: str) -> tuple[int, ...]:
        return self.adapter.checkpoint.specs[self.parts[role]].shape

    def fits(self, shape: tuple[int, ...], *, transposed: bool) -> bool:
        roles = set(self.parts) - {"whole", "magnitude", "tokens", "bias"}
        if not roles:
            return "magnitude" not in self.parts and ("whole" not in self.parts or self.shape("whole") == shape)
        if roles not in ({"down", "up"}, {"embedding down", "embedding up"}):
            return False
        down, up = (self.shape(role) for role in sorted(roles))
        stored = (down[1], up[0]) if transposed or "embedding up" in roles else (up[0], down[1])
        return len(down) == len(up) == 2 and down[0] == up[1] and stored == shape

    def apply(self, base: Callable[[], Tensor], *, transposed: bool) -> Tensor:
        """Returns the base tensor with the update merged in, in fp32. `transposed` means [inputs, outputs]."""
        parts = {role: self.adapter.checkpoint.read(name).float() for role, name in self.parts.items()}
        tensor = parts["whole"] if "whole" in parts else base().to(torch.float32, copy=True)
        if "tokens" in parts:
            tensor[self.adapter.trained_tokens(self.module)] = parts["tokens"]
        if "bias" in parts:
            rank = self.adapter.checkpoint.specs[self.parts["bias"].removesuffix("bias") + "weight"].shape[1]
            tensor += self.adapter.scale(self.module, rank) * parts["bias"]
        is_embedding = "embedding up" in parts
        down, up = (parts.get(f"embedding {role}" if is_embedding else role) for role in ("down", "up"))
        if down is not None and up is not None:
            by_output = tensor.T if transposed or is_embedding else tensor  # a view
            by_output.addmm_(up, down, alpha=self.adapter.scale(self.module, len(down)))
            if "magnitude" in parts:  # DoRA
                by_output *= parts["magnitude"].view(-1, 1) / by_output.norm(dim=1, keepdim=True)
        return tensor


def changes_of(adapter: Adapter) -> dict[str, WeightUpdate]:
    changes: dict[str, WeightUpdate] = {}
    for name in adapter.checkpoint.specs:
        if ".original_module." in name:  # the frozen twin of a module in `modules_to_save`
            continue
        own = name.replace("_orig_mod.", "").removeprefix(_PREFIX)
        suffix = next((suffix for suffix in _ROLES if own.endswith(f".{suffix}")), None)
        if suffix:
            module = _WRAPPERS.sub("", own.removesuffix(suffix)).removesuffix(".")
            role = _ROLES[suffix]
            key = f"{module}.bias" if role == "bias" else f"{module}.weight"
        else:
            key = _WRAPPERS.sub("", own)
            role = "whole"
            module = key.rpartition(".")[0]
        changes.setdefault(key, WeightUpdate(adapter, module)).parts[role] = name
    if not changes:
        raise adapter.refusal("it holds no tensors")
    return changes
