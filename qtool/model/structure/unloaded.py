"""Detects checkpoint tensors that the config has no place for, which transformers would drop with a warning."""

import re
from collections.abc import Iterable
from typing import Any

from torch import nn

from qtool.common.errors import InputError, abridged
from qtool.storage.checkpoint import CONFIG_FILE

_MTP_COUNT_KEYS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")
_MTP_TENSOR = re.compile(r"(.*\.\d+\.)(eh_proj|enorm|hnorm)\.")
_NUMBERED = re.compile(r"\.(\d+)(?=\.)")


def check_nothing_is_dropped(model: Any, stored: dict[str, str], names: Iterable[str]) -> None:
    """Rejects a checkpoint with extra layers, experts or biases. Other heads, old buffers and MTP layers may stay."""
    loaded = set(stored.values())
    expected = "|".join(model._keys_to_ignore_on_load_unexpected or ["(?!)"])
    unloaded = [name for name in names if name not in loaded and not re.search(expected, name)]
    mtp_prefixes = tuple(part[1] for name in unloaded if (part := _MTP_TENSOR.match(name)))
    held = _module_list_lengths(loaded)
    found = _module_list_lengths(name for name in unloaded if not name.startswith(mtp_prefixes))
    config = model.config.get_text_config()
    mtp_layers = max(vars(config).get(key) or 0 for key in _MTP_COUNT_KEYS)
    for members, count in found.items():
        if members in held and count > held[members] + mtp_layers:
            raise InputError(
                f"The checkpoint has {count} of {members}, and {CONFIG_FILE} calls for {held[members]}, so the rest "
                "would be dropped. Use the config that was saved with these weights."
            )
    modules = dict(model.named_modules())
    layers = (key.removesuffix(".weight") for key in stored if key.endswith(".weight"))
    linear = {stored[f"{name}.weight"] for name in layers if isinstance(modules.get(name), nn.Linear)}
    in_blocks = (name for name in unloaded if _NUMBERED.search(name) and name.endswith(".bias"))
    if biases := [name for name in in_blocks if f"{name.removesuffix('.bias')}.weight" in linear]:
        raise InputError(
            f"The checkpoint has {abridged(biases)}, and {CONFIG_FILE} calls for no such bias, so it would be dropped. "
            "Use the config that was saved with these weights."
        )


def _module_list_lengths(names: Iterable[str]) -> dict[str, int]:
    lengths: dict[str, int] = {}
    for name in names:
        for number in _NUMBERED.finditer(name):
            members = name[: number.start()]
            lengths[members] = max(lengths.get(members, 0), int(number[1]) + 1)
    return lengths
