"""Reads a model's provenance and licence from its own files. The result is published, so it has no local paths."""

import re
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

import yaml
from huggingface_hub import ModelCard

from qtool.common.errors import InputError
from qtool.common.validation import read_text
from qtool.storage.checkpoint import CONFIG_FILE, read_json
from qtool.storage.local_paths import HUB_ID, is_cached_hub_model, mentions_a_local_path
from qtool.storage.side_files import CARD_FILE, is_card
from qtool.storage.source import Source

_STATED = ("license", "license_name", "license_link", "language", "pipeline_tag", "tags", "base_model")
_LIMIT_BYTES = 1 << 20


@dataclass(frozen=True)
class Origin:
    name: str
    """The model's public name: the user's choice, else its hub name without the owner, else its model type."""
    hub_id: str | None
    base_models: list[str]
    """The hub ids of the model and its adapter or, for a local model, of the bases that it says it was made from."""
    stated: dict[str, Any]
    """The licence, language, tags and similar fields in the metadata of the source's model card."""

    @property
    def relation(self) -> str:
        """The hub's `base_model_relation` for the result. A local model that names a base is a finetune of it."""
        return "finetune" if self.base_models and not self.hub_id and "base_model" in self.stated else "quantized"

    @classmethod
    def of(cls, source: Source, name: str | None = None) -> "Origin":
        card = source.unadapted.folder / (source_card(source.unadapted) or CARD_FILE)
        stated = _stated(card)
        hub_id = _hub_id(source)
        adapter = [source.adapter] if source.adapter and source.adapter_revision else []
        config = {} if source.is_bare else read_json(source.folder / CONFIG_FILE)
        bases = [hub_id] if hub_id else _ancestors(config, stated)
        on_the_hub = next(iter(adapter), None) if source.adapter else hub_id
        name = name or (on_the_hub or str(config.get("model_type") or "weights")).rpartition("/")[2]
        return cls(name, hub_id, [*bases, *adapter], stated)


def source_card(source: Source) -> str | None:
    """Returns the file name of the source's model card, whether or not it is to be copied."""
    cards = filter(is_card, source.sizes)
    return min((file for file in cards if (source.folder / file).exists()), default=None)


def _hub_id(source: Source) -> str | None:
    """Returns the hub id of a source that was named by one, or that is a folder in the hub's cache."""
    cached = re.search(r"models--([\w.-]+?)--([\w.-]+)/snapshots/[0-9a-f]{40}$", PurePath(source.name).as_posix())
    return source.name if source.revision else cached and f"{cached[1]}/{cached[2]}"


def _ancestors(config: dict[str, Any], stated: dict[str, Any]) -> list[str]:
    """Returns the hub ids of a local model's bases. Trainers often record a path, which the hub would refuse."""
    if named := stated.get("base_model"):
        names = named if isinstance(named, list) else [named]
        return [name for name in names if HUB_ID.fullmatch(name) and not Path(name).exists()]
    loaded_from = str(config.get("_name_or_path"))
    return [loaded_from] if is_cached_hub_model(loaded_from) else []


def _stated(card: Path) -> dict[str, Any]:
    """Returns the publishable metadata of a model card, or nothing if the card cannot be read."""
    try:
        stated = ModelCard(read_text(card, "card", _LIMIT_BYTES), ignore_metadata_errors=True).data
    except (InputError, yaml.YAMLError, ValueError, TypeError, RecursionError):
        return {}
    texts = {key: value for key in _STATED if _is_text(value := stated.get(key))}
    return {key: value for key, value in texts.items() if not mentions_a_local_path(str(value))}


def _is_text(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(isinstance(part, str) for part in value))
