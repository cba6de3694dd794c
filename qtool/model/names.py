"""The one place that maps a checkpoint's tensor names to the model's, as transformers does on load."""

from collections.abc import Iterable
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from qtool.errors import InputError


def stored_names(model: Any, names: Iterable[str]) -> dict[str, str]:
    """The checkpoint's name for each tensor of the model that it holds."""
    transforms = get_model_conversion_mapping(model)
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    state = model.state_dict()
    found = {}
    for name in names:
        key, converter = rename_source_key(name, renamings, converters, model.base_model_prefix, state)
        if key not in state and name in state:
            key, converter = name, None
        if converter is not None:
            raise InputError(
                f"transformers fuses or reshapes {name} as it loads {type(model).__name__}, as it does with experts. "
                "qtool cannot quantize such a model yet; it takes dense decoders."
            )
        if key in state:
            found[key] = name
    return found
