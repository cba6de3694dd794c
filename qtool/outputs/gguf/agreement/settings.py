"""Compares a GGUF file's settings with a float model's config.

qtool grades a file's weights in the float model's code, so nothing else would show a wrong setting.
"""

import math
import re
from collections import ChainMap
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from gguf import PoolingType

from qtool.common.errors import InputError, abridged
from qtool.model.pooling import is_embedder
from qtool.model.structure.outline import held_keys
from qtool.model.structure.skeleton import Skeleton
from qtool.outputs.gguf.agreement.config_keys import Accepted, ConfigView, accepted_settings, rotary_frequencies
from qtool.outputs.gguf.families.family import Settings
from qtool.outputs.gguf.purpose import pooling_type
from qtool.outputs.gguf.reading import GgufModel, TemplateFamily
from qtool.outputs.gguf.rotary import longrope_switch
from qtool.outputs.gguf.tensor_mapping import parse_name
from qtool.outputs.gguf.translation import Translation, described_family, translated_as

ROTARY_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")

_REQUIRED = ("block_count", "context_length", "embedding_length")
_DEFAULTS = {
    "rope.freq_base": 10000.0,
    "rope.scaling.type": "linear",
    "rope.scaling.factor": 1.0,
    "rope.scaling.attn_factor": 1.0,
    "rope.scaling.yarn_beta_fast": 32.0,
    "rope.scaling.yarn_beta_slow": 1.0,
    "rope.scaling.yarn_log_multiplier": 0.0,
    "attention.causal": True,
}
"""The values that llama.cpp assumes for settings that a file leaves out."""
_MULTIPLIERS = ("attention.scale", "embedding_scale", "residual_scale", "logit_scale")
_SAFE_TO_ADD = (
    *("rope.freq_base", "rope.scaling.original_context_length", "rope.scaling.attn_factor"),
    *("rope.scaling.yarn_truncate", "attention.causal"),
)
"""Settings that mean the same in every architecture, so that qtool can add them for one that it does not know."""
_WITHOUT_EFFECT = ("context_length", "tensor_data_layout", "nextn_predict_layers", "classifier.output_labels")
_INTERVAL = ("full_attention_interval",)
_WIDTH_OF = {
    "feed_forward_length": ("ffn_down.weight", "ffn_down_exps.weight"),
    "expert_feed_forward_length": ("ffn_down_exps.weight",),
    "expert_shared_feed_forward_length": ("ffn_down_shexp.weight",),
    "ssm.inner_size": ("ssm_out.weight",),
    "ssm.time_step_rank": ("ssm_dt.weight", "ssm_dt.bias"),
}
"""Maps a setting to tensors: llama.cpp checks it against the last dimension of the first one that the file has."""
_CARRIED_BY_THE_CONVERTER = re.compile("RoPE setting|YaRN with")
"""Matches the limits that only qtool's own writer has. A converter can store these settings, so they are compared."""


class SettingsCheck:
    """Compares a GGUF file's settings with those of a float model, whose config is in `folder`."""

    def __init__(self, file: GgufModel, skeleton: Skeleton, folder: Path) -> None:
        self._file = file
        self._skeleton = skeleton
        self._folder = folder
        self._family = TemplateFamily(file)
        self._view = ConfigView(skeleton)
        self._stated = self._family.settings()
        self.added: Settings = {}
        """Settings from the model's config that add to the GGUF file's own, or override them."""

    @cached_property
    def description(self) -> Translation | None:
        """qtool's built-in GGUF translation of the model, or None if it has none for the file's architecture."""
        family = described_family(self._skeleton.model, self._folder)
        if family and family.architecture == self._family.architecture:
            with suppress(InputError):
                return translated_as(family, self._skeleton.model, held_keys(self._skeleton.stored))
        return None

    @property
    def depth(self) -> int:
        """The file's number of blocks, without its MTP layers."""
        return self._file.value(self._full_key("block_count")) - self._file.mtp_layers

    def complete(self) -> None:
        """Fills in from the config the context length, and any setting that the GGUF file leaves out."""
        if self.description:
            own = self.description.settings | {"attention.causal": self._is_causal}
        else:
            own = {key: self._accepted[key][0] for key in _SAFE_TO_ADD if key in self._accepted}
        lacking = (key for key in own if key not in self._stated and key != "vocab_size")
        self.added = {key: own[key] for key in lacking if own[key] != _DEFAULTS.get(key)}
        if "attention.recurrent_layers" in self._stated:  # older builds read the interval in its place
            self.added |= {key: self._accepted[key][0] for key in _INTERVAL if self._accepted.get(key, [None])[0]}
        if context := own.get("context_length") or self._positions:
            self.added["context_length"] = context

    def faults(self) -> list[str]:
        """Lists the settings for which llama.cpp would compute something else than the float model does."""
        stated = ChainMap(self.added, self._stated)
        if missing := [key for key in _REQUIRED if key not in stated]:
            return [f"{self._full_key(key)} is missing" for key in missing]
        faults = self.depth_faults()
        defaults = _DEFAULTS | dict.fromkeys(_MULTIPLIERS if self.description else (), 1.0)
        ignored = (*_WITHOUT_EFFECT, *(_INTERVAL if "attention.recurrent_layers" in stated else ()))
        for key, value in {**defaults, **stated}.items():
            accepted = self._accepted.get(key) or (self._view.under_its_own_name(key) if key in stated else [])
            if accepted and key not in ignored and not any(self._agrees(key, value, each) for each in accepted):
                found = f"is {_shown(value)}" if key in stated else "is missing"
                faults.append(f"{self._full_key(key)} {found}, and the float model has {_shown(accepted[0])}")
        return [*faults, *self._rotary_tensor_faults(), *self._family_faults()]

    def depth_faults(self) -> list[str]:
        layers = self._view.first("num_hidden_layers")
        numbers = {parse_name(name)[0] for name in self._file.tensors} - {None}
        with_tensors = max(filter(None, numbers), default=0) + 1 - self._file.mtp_layers
        if not isinstance(self._stated.get("block_count"), int):
            return [f"{self._full_key('block_count')} is missing"]
        if layers and (depth := max(self.depth, with_tensors) if self.depth == layers else self.depth) != layers:
            return [f"it has {depth} layers, and the float model has {layers}"]
        return []

    def unchecked(self) -> list[str]:
        """Returns the file's settings that no key of the config is known to correspond to."""
        known = {*self._accepted, *_WITHOUT_EFFECT, "block_count"}
        others = (key for key in self._stated if key not in known and not self._view.under_its_own_name(key))
        return [self._full_key(key) for key in others]

    def _full_key(self, key: str) -> str:
        return f"{self._family.architecture}.{key}"

    @property
    def _positions(self) -> int | None:
        embedding = self._file.tensors.get("position_embd.weight")
        return embedding.shape[0] if embedding else longrope_switch(self._view.config) or self._skeleton.max_positions

    @property
    def _is_causal(self) -> bool:
        configs = (self._skeleton.model.config, self._view.config)
        says_no = any(getattr(config, "is_causal", None) is False for config in configs)
        if says_no or self._view.first("use_bidirectional_attention") is True:
            return False
        modules = self._skeleton.model.modules()
        return self._skeleton.continues_text or any(getattr(module, "is_causal", None) is True for module in modules)

    @cached_property
    def _accepted(self) -> Accepted:
        accepted = accepted_settings(self._view, self._skeleton)
        for key, roles in _WIDTH_OF.items():
            accepted[key] = [*accepted.get(key, ()), self._widths(roles)]
        if embedding := self._file.tensors.get("token_embd.weight"):
            accepted["vocab_size"] = [embedding.shape[0], self._skeleton.vocabulary]
        for key, value in self.description.settings.items() if self.description else ():
            accepted[key] = [value, *accepted.get(key, ())]
        accepted.pop("block_count", None)
        if not any("attn_" in name and "norm" not in name for name in self._file.tensors):
            accepted["attention.head_count"] = [0, *accepted.get("attention.head_count", ())]
        accepted["pooling_type"] = self._poolings()
        if not self._skeleton.model.config.is_encoder_decoder:
            accepted["attention.causal"] = [self._is_causal]
        return {key: values for key, values in accepted.items() if values}

    def _widths(self, roles: tuple[str, ...]) -> list[int]:
        """Returns for each block the last dimension of the first of these tensors that it has, or else 0."""
        widths = []
        for block in range(self.depth):
            held = (self._file.tensors.get(f"blk.{block}.{role}") for role in roles)
            widths.append(next((tensor.shape[-1] for tensor in held if tensor), 0))
        return widths

    def _poolings(self) -> list[int]:
        if any(name.startswith("cls.") for name in self._file.tensors):
            return [int(PoolingType.RANK), int(PoolingType.NONE)]
        if is_embedder(self._folder):
            return [int(pooling_type(self._folder, self._family))]
        return [int(PoolingType.NONE)] if self._skeleton.continues_text else []

    def _agrees(self, key: str, found: Any, expected: Any) -> bool:
        if not (isinstance(found, list) or isinstance(expected, list)):
            return _equal(found, expected)
        if key == "rope.dimension_sections":
            return bool(found == expected)
        pairs = enumerate(zip(self._by_block(found), self._by_block(expected), strict=False))
        is_whole = not isinstance(found, list) or len(found) >= self.depth
        return is_whole and all(self._agrees_in_block(key, block, *pair, found) for block, pair in pairs)

    def _agrees_in_block(self, key: str, block: int, found: Any, expected: Any, whole: Any) -> bool:
        """True if a setting is right for one block. In a list, 0 marks a block that lacks the part, like attention."""
        if key in _WIDTH_OF:
            return found == expected or not expected
        if not key.startswith("attention.head_count") or not isinstance(whole, list):
            return _equal(found, expected)
        roles = {parse_name(name)[1] for name in self._file.tensors if name.startswith(f"blk.{block}.")}
        if "attn_output" not in roles:
            return found == 0 or key == "attention.head_count"
        return found == expected or (found == 0 and "ssm_a" in roles)

    def _by_block(self, value: Any) -> list[Any]:
        return value[: self.depth] if isinstance(value, list) else [value] * self.depth

    def _rotary_tensor_faults(self) -> list[str]:
        """Lists faults in the tensors that store some kinds of RoPE scaling as a divisor for each frequency."""
        rotary = self._view.rotary
        frequencies = next(iter(rotary_frequencies(self._skeleton).values()), None)
        expected = {f"rope_factors_{each}.weight": rotary.get(f"{each}_factor") for each in ("long", "short")}
        multipliers = {name: 1 / torch.tensor(factors) for name, factors in expected.items() if factors}
        needs_a_tensor = rotary.get("rope_type") in ("llama3", "proportional")
        may_be_plain = "rope_freqs.weight" in self._file.tensors and not multipliers
        if frequencies is not None and "rope_theta" in rotary and (needs_a_tensor or may_be_plain):
            plain = rotary["rope_theta"] ** -(torch.arange(len(frequencies)) / len(frequencies))
            multipliers["rope_freqs.weight"] = frequencies.float() / plain if needs_a_tensor else torch.ones_like(plain)
        context = self.added.get("context_length") or self._stated["context_length"]
        switch = longrope_switch(self._view.config) or math.inf
        runs_long = rotary.get("short_factor") == rotary.get("long_factor") and context > switch  # type: ignore[operator]
        faults = []
        for name in (name for name in ROTARY_TENSORS if not (runs_long and "short" in name)):
            if name not in self._file.tensors:
                faults += [f"{name} is missing"] if name in multipliers else []
            elif name not in multipliers or not _close(1 / self._file.whole_tensor(name).float(), multipliers[name]):
                faults.append(f"{name} is not the float model's RoPE scaling")
        return faults

    def _family_faults(self) -> list[str]:
        """Lists where the model differs from what llama.cpp hard-codes and no file can set, such as the activation."""
        found = self.description.family.faults() if self.description else {}
        faults = (what for what, is_there in found.items() if is_there and not _CARRIED_BY_THE_CONVERTER.search(what))
        return [f"the float model has {what}, and llama.cpp's {self._family.architecture} does not" for what in faults]


def check_settings(file: GgufModel, skeleton: Skeleton, folder: Path) -> None:
    if faults := SettingsCheck(file, skeleton, folder).faults():
        raise InputError(f"llama.cpp would compute another model than the float one: {abridged(faults)}.")


def _equal(found: object, expected: object) -> bool:
    if isinstance(found, int | float) and isinstance(expected, int | float):
        return math.isclose(found, expected, rel_tol=1e-4)
    return found == expected


def _close(found: torch.Tensor, expected: torch.Tensor) -> bool:
    return found.shape == expected.shape and torch.allclose(found, expected.float(), rtol=1e-3, atol=1e-12)


def _shown(value: object) -> str:
    if isinstance(value, list) and len(set(value)) == 1:
        return _shown(value[0])
    return f"{value:g}" if isinstance(value, float) else str(value)[:60]
