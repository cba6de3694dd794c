"""Reads a model's config.json as transformers does. No other module looks for a key in the raw file."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qtool.storage.checkpoint import CONFIG_FILE, read_json

QUANTIZATION_KEY = "quantization_config"
_TEXT_CONFIG_KEYS = ("text_config", "decoder", "generator")
"""The keys under which a wrapper model's config holds the settings of its text decoder."""


@dataclass(frozen=True)
class ModelConfig:
    settings: Mapping[str, Any]

    @classmethod
    def read(cls, folder: Path) -> "ModelConfig":
        return cls(read_json(folder / CONFIG_FILE))

    def get(self, key: str) -> Any:
        """Returns a setting from the top level or, where it is missing or null there, from the text config."""
        found = self.settings.get(key)
        return self.settings[self._text_key].get(key) if found is None and self._text_key else found

    @property
    def quantization(self) -> Any:
        """The model's `quantization_config`, from the top level or the text config, or an empty dict."""
        within = self.settings[self._text_key].get(QUANTIZATION_KEY) if self._text_key else None
        return self.settings.get(QUANTIZATION_KEY) or within or {}

    def without_quantization(self) -> "ModelConfig":
        return ModelConfig(_without(self.settings, QUANTIZATION_KEY))

    def with_text_settings(self, **changes: Any) -> "ModelConfig":
        """Returns a copy in which the text model has these settings, as has a wrapper that repeats them."""
        if not self._text_key:
            return ModelConfig({**self.settings, **changes})
        # A wrapper has its own default for the tie, whether or not the file states it.
        outer = {key: value for key, value in changes.items() if key in self.settings or key == "tie_word_embeddings"}
        return ModelConfig({**self.settings, **outer, self._text_key: self.settings[self._text_key] | changes})

    @property
    def _text_key(self) -> str | None:
        return next((key for key in _TEXT_CONFIG_KEYS if isinstance(self.settings.get(key), dict)), None)


def _without(settings: Mapping[str, Any], key: str) -> dict[str, Any]:
    """Returns nested settings with a key dropped at every depth."""
    kept = {name: value for name, value in settings.items() if name != key}
    return {name: _without(value, key) if isinstance(value, dict) else value for name, value in kept.items()}
