"""A transformers model in llama.cpp's terms. One that llama.cpp would compute differently is refused."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
from torch import Tensor

from qtool.common.errors import InputError
from qtool.model.layers import is_within, qualified
from qtool.model.pooling import is_embedder
from qtool.model.structure.architecture import is_causal
from qtool.model.structure.probing import setting_that_matters
from qtool.outputs.gguf.families.catalog import FAMILIES, WRAPPERS
from qtool.outputs.gguf.families.family import Family, Settings
from qtool.outputs.gguf.place import Place

_IN_A_BLOCK = re.compile(r"(?:model\.layers|encoder\.layer)\.(?P<block>\d+)\.(?P<inner>.+)")
_OF_AN_EXPERT = re.compile(r".*experts\.(?P<expert>\d+)\.(?P<side>gate|up|down)_proj(?P<suffix>\.\w+)")
_NAME = re.compile(r"(?:blk\.\d+\.)?(?P<role>.+?)(?P<suffix>\.weight|\.bias)?")


@dataclass(frozen=True)
class Translation:
    family: Family
    places: dict[str, Place]
    """By the model's key. Towers and other parts that the file leaves out have none."""
    added_tensors: dict[str, Tensor]

    @property
    def settings(self) -> Settings:
        """By their whole keys."""
        settings = self.family.settings()
        if down := next((place for place in self.places.values() if place.role == "ffn_down"), None):
            settings["feed_forward_length"] = down.shape[1]  # some configs hold what the width is worked out from
        return {f"{self.family.architecture}.{key}": value for key, value in settings.items()}


def translated(model: Any, keys: Iterable[str], folder: Path) -> Translation:
    """`model` has its experts unstacked, `keys` are those of its tensors to place, and `folder` has its config."""
    family = _family_of(model, folder)
    decoder = model if model.base_model is model else model.get_decoder()
    modules = {module: name for name, module in model.named_modules()}
    prefixes = {modules[decoder]: "model" if family.continues_text else ""}
    if decoder is not model:
        prefixes[modules[model.get_output_embeddings()]] = "lm_head"
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == family.architecture)
    known, shapes = gguf.get_tensor_name_map(kind, 1), dict(model.named_parameters(remove_duplicate=False))
    places = {}
    for key in keys:
        prefix = next((prefix for prefix in prefixes if is_within(key, prefix)), None)
        if key in shapes and prefix is not None and not any(is_within(key, part) for part in family.unused_modules):
            plain_key = qualified(prefixes[prefix], key.removeprefix(prefix).removeprefix("."))
            place = _plain_place(family, known, plain_key, tuple(shapes[key].shape))
            if place is None or (place.suffix == ".bias" and place.role not in family.biased_roles):
                raise family.refusal(f"the tensor {key}")
            places[key] = family.placed(place)
    return Translation(family, places, family.added_tensors(decoder))


def _family_of(model: Any, folder: Path) -> Family:
    config = model.config.get_text_config()
    is_known = config.model_type in FAMILIES and model.config.model_type in (config.model_type, *WRAPPERS)
    family = FAMILIES[config.model_type](config) if is_known and not model.is_remote_code() else None
    is_headless = model.base_model is model
    embeds = is_headless and (not family or not family.continues_text or is_embedder(folder))
    if not family or not (embeds or (family.continues_text and is_causal(model))):
        raise InputError(
            f"qtool cannot write {type(model).__name__} for llama.cpp. Use --format auto. GGUF is for language "
            f"models and embedders of these model types: {', '.join(FAMILIES)}."
        )
    if fault := next((what for what, found in family.faults().items() if found), None):
        raise family.refusal(fault)
    return family


def _plain_place(family: Family, known: gguf.TensorNameMap, key: str, shape: tuple[int, ...]) -> Place | None:
    """`key` is as a text model alone would have it."""
    block = None
    if within := _IN_A_BLOCK.fullmatch(key):
        block, inner = int(within["block"]), within["inner"]
        if of_expert := _OF_AN_EXPERT.fullmatch(inner):
            role = f"ffn_{of_expert['side']}_exps"
            return Place(block, role, of_expert["suffix"], shape, int(of_expert["expert"]))
        first_block_key = key.replace(f".{block}.", ".0.", 1)
        name = family.roles.get(inner.removesuffix(".weight")) or known.get_name(first_block_key, (".weight", ".bias"))
    else:
        name = known.get_name(key, (".weight", ".bias"))
    parts = _NAME.fullmatch(name or "")
    return Place(block, parts["role"], parts["suffix"] or "", shape) if parts else None


def check_no_setting_is_lost(family: Family) -> None:
    """Before a file is written. One that an earlier release wrote opens whatever this would say of it."""
    if key := setting_that_matters(family.config, family.accounted_settings):
        raise family.refusal(f"the setting {key} = {family.config.to_dict()[key]}")
