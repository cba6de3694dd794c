"""Opens a PEFT adapter. Any kind or option that qtool would not merge exactly is refused by name."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from qtool.common.errors import InputError
from qtool.common.validation import validated
from qtool.storage import hub
from qtool.storage.checkpoint import ADAPTER_CONFIG_FILE, Checkpoint, read_header, read_json
from qtool.storage.side_files import is_wanted, sort_side_files
from qtool.storage.source import folder_files

_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_UNDERSTOOD = {
    "peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision", "inference_mode",
    "r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora", "use_dora", "lora_bias", "bias", "lora_dropout",
    "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save", "fan_in_fan_out",
    "trainable_token_indices", "ensure_weight_tying", "init_lora_weights", "eva_config", "runtime_config",
    "megatron_core", "qalora_group_size",
}  # fmt: skip
_NOT_MERGED = {
    "megatron_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config", "velora_config",
    "alora_invocation_tokens", "use_qalora", "monteclora_config", "layer_replication", "target_parameters",
    "use_bdlora", "arrow_config", "kasa_config",
}  # fmt: skip
"""The peft config keys that qtool cannot merge. peft ignores unknown keys, such as those that trainers add."""
_NEWEST_KNOWN_PEFT = (0, 22)
_INITS_THAT_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal")
"""The LoRA inits that leave the base weights alone. PiSSA, LoftQ and others change them without saving that."""


class _Settings(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    base_model_name_or_path: str | None = None
    revision: str | None = None
    lora_alpha: float = 8
    alpha_pattern: dict[re.Pattern[str], float] | None = None
    use_rslora: bool | None = None
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None


@dataclass(frozen=True)
class Adapter:
    name: str
    """The adapter's hub id or absolute path."""
    revision: str | None
    config: dict[str, Any]
    checkpoint: Checkpoint
    sizes: dict[str, int]

    def scale(self, module: str, rank: int) -> float:
        patterns = self.config.get("alpha_pattern") or {}
        own = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
        alpha = next(own, self.config.get("lora_alpha", 8))
        return alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)

    def trained_tokens(self, module: str) -> list[int]:
        stated = self.config.get("trainable_token_indices") or []
        if isinstance(stated, dict):
            return next((indices for name, indices in stated.items() if module.endswith(name)), [])
        return stated

    def refusal(self, cause: str) -> InputError:
        return InputError(
            f"qtool cannot merge the adapter {self.name}: {cause}. Merge it with peft, and quantize that."
        )


def open_adapter(name: str, revision: str | None = None, included: Sequence[str] = ()) -> Adapter:
    """Opens and validates a LoRA adapter in a folder or on the hub. Adapters are small, so it is downloaded whole."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        folder = folder.resolve()
        name = str(folder)
        revision = None
        sizes = folder_files(folder, is_wanted)
    elif hub.is_repository_id(name):
        folder, revision, sizes = _fetched(name, revision, included)
    else:
        raise InputError(f"There is no folder {name}, and that is not a hub id (owner/name). Check --adapter.")
    weights = next((file for file in _WEIGHT_FILES if file in sizes), None)
    if ADAPTER_CONFIG_FILE not in sizes or weights is None:
        raise InputError(f"The adapter {name} needs {ADAPTER_CONFIG_FILE} and {_WEIGHT_FILES[0]}, as peft saves them.")
    checkpoint = Checkpoint.of_one_file(folder / weights, read_header(folder / weights))
    adapter = Adapter(name, revision, read_json(folder / ADAPTER_CONFIG_FILE), checkpoint, sizes)
    _check_config(adapter)
    return adapter


def _fetched(name: str, revision: str | None, included: Sequence[str]) -> tuple[Path, str, dict[str, int]]:
    try:
        commit, sizes, digests = hub.list_files(name, revision)
    except hub.Unreachable:
        if (cached := hub.cached_snapshot(name, revision)) is None:
            raise
        return cached, cached.name, folder_files(cached)
    if ADAPTER_CONFIG_FILE not in sizes:
        raise InputError(f"{name} has no {ADAPTER_CONFIG_FILE}, so it is not an adapter. Give it as the source.")
    weights = [file for file in _WEIGHT_FILES if file in sizes][:1]

    def fetch(file: str) -> Path:
        return hub.download(name, commit, file, digests.get(file))

    for file in (*weights, *sort_side_files(sizes, weights, included, fetch)[0]):
        fetch(file)
    hub.remember_revision(name, revision, commit)
    return hub.download(name, commit, ADAPTER_CONFIG_FILE).parent, commit, sizes


def _check_config(adapter: Adapter) -> None:
    config = adapter.config
    if str(config.get("peft_type")).upper() != "LORA":
        raise adapter.refusal(f"its kind is {config.get('peft_type')}, and qtool merges LoRA, rsLoRA and DoRA")
    if config.get("init_lora_weights") not in _INITS_THAT_KEEP_THE_BASE:
        raise adapter.refusal(f"it was initialized with {config['init_lora_weights']}, which changes the base weights")
    validated(_Settings, config, f"{ADAPTER_CONFIG_FILE} of the adapter {adapter.name} needs fixing")
    saved_by = tuple(map(int, re.findall(r"\d+", str(config.get("peft_version")))[:2]))
    for key in (key for key, value in config.items() if value and key not in _UNDERSTOOD):
        may_be_a_newer_option = saved_by > _NEWEST_KNOWN_PEFT and not key.startswith("unsloth")
        if key in _NOT_MERGED or may_be_a_newer_option:
            raise adapter.refusal(f"it uses {key}")
