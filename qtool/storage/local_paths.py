"""Finds and removes local paths in a source's files, so that they do not reach the folder that people upload."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import constants

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)

_WITHIN_TEXT = re.compile(
    r"""(?<![^\s"'`(\[=:,])                        # at the start of a word
    (?: ~/ | file:// | [A-Za-z]:[\\/] | \\\\[\w.-]+\\
      | /(?!(?:path|v\d|api|bin|usr|dev)/)[\w.@+-]+/[\w.@+-] )  # manuals write these for no one's machine in particular
    """,
    re.VERBOSE,
)
_AS_A_VALUE = re.compile(r"(\.{0,2}|~)/[^\s/]|\.{1,2}\\")
_ORIGIN_KEYS = ("_name_or_path", "name_or_path")
"""The config keys under which transformers records where it loaded from. It never reads them back."""
_PATH_KEY = re.compile(r".*(path|dir|directory|folder|file)s?")
_TEXT_KEY = re.compile(r"id2label|label2id|.*tokens?(_decoder)?|.*template|prompts|.*pattern")
"""Matches config keys whose values are the model's own text, however much one looks like a path."""


def mentions_a_local_path(text: str) -> bool:
    return bool(_WITHIN_TEXT.search(text))


def hub_cache_of(name: str) -> Path:
    return Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")


def is_cached_hub_model(name: str) -> bool:
    """Returns whether a name is in the local hub cache. Asking the hub could leak a path like `checkpoints/run-2`."""
    snapshots = hub_cache_of(name) / "snapshots"
    return bool(HUB_ID.fullmatch(name)) and any(snapshots.glob("*/*"))


def without_local_paths(config: Mapping[str, Any], *, has_own_code: bool = False) -> dict[str, Any]:
    """Returns a config without its entries that hold paths. Hub ids that a model's remote code may load are kept."""
    has_own_code = has_own_code or "auto_map" in config
    kept = {}
    for key, value in config.items():
        if key == "auto_map":
            kept[key] = _without_folders(value)
        elif _TEXT_KEY.fullmatch(key):
            kept[key] = value
        elif not _is_a_path(key, value, has_own_code):
            kept[key] = _cleaned(key, value, has_own_code)
    return kept


def _cleaned(key: str, value: Any, has_own_code: bool) -> Any:
    if isinstance(value, Mapping):
        return without_local_paths(value, has_own_code=has_own_code)
    if isinstance(value, list):
        return [_cleaned(key, part, has_own_code) for part in value if not _is_a_path(key, part, has_own_code)]
    return value


def _is_a_path(key: str, value: Any, has_own_code: bool) -> bool:
    if not isinstance(value, str) or not value:
        return False
    if _AS_A_VALUE.match(value) or mentions_a_local_path(value):
        return True
    if key in _ORIGIN_KEYS:
        return not is_cached_hub_model(value)
    is_beside_the_config = key.endswith(("file", "files")) and not re.search(r"[/\\]", value)
    may_be_loaded = has_own_code and HUB_ID.fullmatch(value)
    return bool(_PATH_KEY.fullmatch(key.lower())) and not (is_beside_the_config or may_be_loaded)


def _without_folders(auto_map: Any) -> Any:
    """Rewrites `/some/folder--module.Class` in an `auto_map` to `module.Class`, whose file is copied too."""
    if isinstance(auto_map, Mapping):
        return {key: _without_folders(value) for key, value in auto_map.items()}
    if isinstance(auto_map, list):
        return list(map(_without_folders, auto_map))
    home, _, name = str(auto_map).rpartition("--")
    return name if home and not HUB_ID.fullmatch(home) else auto_map
