"""Where a model comes from and on what terms, as far as its own files say. It is for publishing: no local paths."""

import re
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

import yaml
from huggingface_hub import ModelCard

from qtool.common.errors import InputError
from qtool.common.validation import read_text
from qtool.storage.checkpoint import CONFIG_FILE, read_json
from qtool.storage.source import Source

CARD_FILE = "README.md"
_STATED = ("license", "license_name", "license_link", "language", "pipeline_tag", "tags", "base_model")
_LIMIT_BYTES = 1 << 20
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class Origin:
    name: str
    """Without its owner, or the folders above it."""
    hub_id: str | None
    base_models: list[str]
    """On the hub: the model itself and its adapter, or else what a local model says that it was made from."""
    stated: dict[str, Any]
    """In its card's metadata."""

    @property
    def relation(self) -> str:
        """Of a quantized copy to the `base_models`. A local model that names a base is not that model itself."""
        return "finetune" if self.base_models and not self.hub_id and "base_model" in self.stated else "quantized"

    @classmethod
    def of(cls, source: Source) -> "Origin":
        card = source_card(source)
        stated, hub_id = _stated(source.folder / card) if card else {}, _hub_id(source)
        adapter = [source.adapter] if source.adapter and source.adapter_revision else []
        bases = [hub_id] if hub_id else _ancestors(source, stated)
        return cls(PurePath(source.adapter or hub_id or source.name).name, hub_id, [*bases, *adapter], stated)


def source_card(source: Source) -> str | None:
    cards = (file for file in source.side_files if file.lower() == CARD_FILE.lower())
    return min((file for file in cards if (source.folder / file).exists()), default=None)


def _hub_id(source: Source) -> str | None:
    """A folder in the hub's cache has one too."""
    cached = re.search(r"models--([\w.-]+?)--([\w.-]+)/snapshots/[0-9a-f]{40}$", PurePath(source.name).as_posix())
    return source.name if source.revision else cached and f"{cached[1]}/{cached[2]}"


def _ancestors(source: Source, stated: dict[str, Any]) -> list[str]:
    """The hub refuses a `base_model` that is no id, and trainers often record a path."""
    named = stated.get("base_model") or (
        None if source.is_bare else read_json(source.folder / CONFIG_FILE).get("_name_or_path")
    )
    names = named if isinstance(named, list) else [str(named)]
    return [name for name in names if _HUB_ID.fullmatch(name) and not Path(name).exists()]


def _stated(card: Path) -> dict[str, Any]:
    """Nothing, from a card that cannot be read."""
    try:
        stated = ModelCard(read_text(card, "card", _LIMIT_BYTES), ignore_metadata_errors=True).data
    except (InputError, yaml.YAMLError, ValueError, TypeError, RecursionError):
        return {}
    return {key: value for key in _STATED if _is_text(value := stated.get(key))}


def _is_text(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(isinstance(part, str) for part in value))
