"""Maps a checkpoint's tensor names to the model's, with the renamings and conversions of transformers' loader."""

import copy
import re
from collections.abc import Iterable, Mapping
from functools import cached_property, lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from qtool.common.errors import InputError, first_line
from qtool.model.experts import ExpertParameter
from qtool.model.structure.architecture import stock_twin
from qtool.storage.checkpoint import Checkpoint, Spec
from qtool.storage.derived import Derivation, derive

_PLAIN_MERGES = ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])


class Names:
    """Maps a checkpoint's tensors to those of a model whose stacked MoE parameters, `stacks`, were split up."""

    def __init__(self, model: Any, stacks: Mapping[str, ExpertParameter]) -> None:
        self._model = model
        self._stacks = stacks
        transforms = get_model_conversion_mapping(model)
        self._renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        self._converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        self._converter_of = {pattern: each for each in self._converters for pattern in each.source_patterns}
        self._keys = dict.fromkeys([*model.state_dict(), *stacks], True)

    def as_loaded(self, checkpoint: Checkpoint) -> Checkpoint:
        """Returns a lazy view of a checkpoint with the splits, joins and stacks that transformers applies on load."""
        joined: dict[str, list[tuple[str, str]]] = {}
        for name, key, pattern in self._renamed(checkpoint.specs):
            if pattern and not self._expert_key(name, key, pattern):
                joined.setdefault(key, []).append((name, pattern))
        converted = lru_cache(maxsize=2)(lambda key: self._convert(key, joined[key], checkpoint.read))
        derivations = {}
        for key, members in joined.items():
            for made, blank in self._convert(key, members, partial(_blank, checkpoint)).items():
                compute = partial(lambda key, made: converted(key)[made], key, made)
                derivations[made] = Derivation(tuple(dict(members)), Spec(blank.dtype, tuple(blank.shape)), compute)
        return self.unstacked(derive(checkpoint, derivations), derivations)

    def stored(self, names: Iterable[str]) -> dict[str, str]:
        """Maps each of the model's keys to its name in the checkpoint, for the tensors that are there."""
        found = {}
        for name, key, pattern in self._renamed(names):
            if pattern and not (key := self._expert_key(name, key, pattern)):
                raise InputError(
                    f"transformers rearranges {name} whenever it loads {type(self._model).__name__}, "
                    "so no quantized form of it would load correctly. qtool does not support this architecture."
                )
            if key not in self._stacks:
                found[key] = name
        return found

    def lacks(self, names: Iterable[str]) -> bool:
        """True if a checkpoint with these tensor names lacks over a tenth of the model's parameters."""
        return len({key for _, key, _ in self._renamed(names)}) < 0.9 * len(dict(self._model.named_parameters()))

    def stacks_on_load(self, stored: Mapping[str, str]) -> bool:
        """True if transformers can rebuild its stacked MoE parameters from the per-expert tensors in `stored`."""
        keys = (stack.key(0, member) for stack in self._stacks.values() for member in range(len(stack.members)))
        names = (stored[key] for key in keys if key in stored and key.endswith("weight"))
        return all(any(pattern for _, _, pattern in self._renamed([name])) for name in names)

    def _renamed(self, names: Iterable[str]) -> Iterable[tuple[str, str, str | None]]:
        """Yields (checkpoint name, model key, converter pattern or None) for each tensor that the model uses."""
        prefix = self._model.base_model_prefix
        for name in sorted(names, key=dot_natural_key):
            key, pattern = rename_source_key(name, self._renamings, self._converters, prefix, self._keys)
            if key not in self._keys:
                key, pattern = rename_source_key(name, [], [], prefix, self._keys)
            if key in self._keys:
                yield name, key, pattern

    def _expert_key(self, name: str, key: str, pattern: str) -> str:
        """Returns the key of a tensor's per-expert layer if its converter only stacks experts, and otherwise ""."""
        converter = self._converter_of[pattern]
        stack = self._stacks.get(key)
        steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
        if not stack or stack.transposed or stack.interleaved or steps not in _PLAIN_MERGES:
            return ""
        if len(converter.source_patterns) != len(stack.members):
            return ""
        return stack.key(int(re.findall(r"\.(\d+)(?=\.)", name)[-1]), converter.source_patterns.index(pattern))

    def _convert(self, key: str, members: list[tuple[str, str]], read: Any) -> dict[str, Tensor]:
        converter = copy.deepcopy(self._converter_of[members[0][1]])
        for name, pattern in members:
            converter.add_tensor(key, name, pattern, read(name))
        try:
            model = self._stock if key in self._stacks else self._model
            made = converter.convert(key, model=model, config=self._model.config)
        except (RuntimeError, ValueError, IndexError, AttributeError) as error:
            raise InputError(
                f"transformers cannot make {key} from the checkpoint ({first_line(error)}). Check that it is whole."
            ) from error
        return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in made.items()}

    @cached_property
    def _stock(self) -> Any:
        """Returns the model with its experts stacked, whose shapes tell a converter whether to transpose."""
        return stock_twin(self._model, torch.float32)

    def unstacked(self, checkpoint: Checkpoint, converted: Iterable[str] = ()) -> Checkpoint:
        """Returns a view of a checkpoint with MoE stacks split by expert. `converted` names need no renaming."""
        keys = {name: key for name, key, pattern in self._renamed(checkpoint.specs) if not pattern}
        derivations = {}
        for name, key in (keys | {name: name for name in converted}).items():
            if stack := self._stacks.get(key):
                whole = _blank(checkpoint, name)
                if stack.flat and whole.dim() and len(whole) % stack.count == 0:
                    whole = whole.unflatten(0, (stack.count, -1))
                if whole.shape[:1] != (stack.count,):
                    shape = list(whole.shape)
                    raise InputError(f"{name} is {shape}, but the config has {stack.count} experts. Fix the config.")
                for member in range(len(stack.members)):
                    spec = Spec(whole.dtype, tuple(stack.cut(whole[0], member).shape))
                    for expert in range(stack.count):
                        compute = partial(_one_expert, checkpoint, name, stack, expert, member)
                        derivations[stack.key(expert, member)] = Derivation((name,), spec, compute)
        return derive(checkpoint, derivations)


def _blank(checkpoint: Checkpoint, name: str) -> Tensor:
    return torch.empty(checkpoint.specs[name].shape, dtype=checkpoint.specs[name].dtype, device="meta")


def _one_expert(checkpoint: Checkpoint, name: str, stack: ExpertParameter, expert: int, member: int) -> Tensor:
    if stack.flat:
        return stack.cut(checkpoint.read(name, mapped=True).chunk(stack.count)[expert].clone(), member)
    return stack.cut(checkpoint.read(name, expert), member)
