"""A transformers model in llama.cpp's terms. One that llama.cpp would compute differently is refused."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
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
from qtool.outputs.gguf.tensor_mapping import TensorMapping, parts_of

_IN_A_BLOCK = re.compile(r"(?:model\.layers|encoder\.layer)\.(?P<block>\d+)\.(?P<inner>.+)")
_OF_AN_EXPERT = re.compile(r".*experts\.(?P<expert>\d+)\.(?P<side>gate|up|down)_proj(?P<suffix>\.\w+)")


@dataclass(frozen=True)
class Translation:
    family: Family
    places: dict[str, TensorMapping]
    """By the model's key. Towers and other parts that the file leaves out have none."""
    added_tensors: dict[str, Tensor]

    @property
    def settings(self) -> Settings:
        """By their whole keys."""
        settings = self.family.settings()
        # Some configs hold what the width is worked out from.
        if widths := [
            place.columns for place in self.places.values() if place.role + place.suffix == "ffn_down.weight"
        ]:
            settings["feed_forward_length"] = widths if len(set(widths)) > 1 else widths[0]
        return {f"{self.family.architecture}.{key}": value for key, value in settings.items()}


def translated(model: Any, keys: Iterable[str], folder: Path) -> Translation:
    """`model` has its experts unstacked, `keys` are those of its tensors to place, and `folder` has its config."""
    return translated_as(_family_of(model, folder), model, keys)


def translated_as(family: Family, model: Any, keys: Iterable[str]) -> Translation:
    decoder = model if model.base_model is model else model.get_decoder()
    modules = {module: name for name, module in model.named_modules()}
    prefixes = {modules[decoder]: "model" if family.continues_text else ""}
    if decoder is not model:
        prefixes[modules[model.get_output_embeddings()]] = "lm_head"
    shapes = {key: tuple(tensor.shape) for key, tensor in model.state_dict().items()}
    places = {}
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for key in keys:
        prefix = next((prefix for prefix in prefixes if is_within(key, prefix)), None)
        is_needed = key in parameters or key.endswith(family.needed_buffers)
        if is_needed and prefix is not None and not any(is_within(key, part) for part in family.unused_modules):
            plain_key = qualified(prefixes[prefix], key.removeprefix(prefix).removeprefix("."))
            places[key] = place_of(family, plain_key, shapes[key])
    return Translation(family, places, family.added_tensors(decoder))


def place_of(family: Family, key: str, shape: tuple[int, ...]) -> TensorMapping:
    """`key` is as a text model alone would have it."""
    place = _plain_place(family, key, shape)
    if place is None or (place.suffix == ".bias" and place.role not in family.biased_roles):
        raise family.refusal(f"the tensor {key}")
    return family.placed(place)


def described_family(model: Any, folder: Path) -> Family | None:
    """Returns qtool's description of a language model or an embedder, if it has one."""
    config = model.config.get_text_config()
    is_known = config.model_type in FAMILIES and model.config.model_type in (config.model_type, *WRAPPERS)
    if not is_known or model.is_remote_code():
        return None
    family = FAMILIES[config.model_type](config)
    embeds = model.base_model is model and (not family.continues_text or is_embedder(folder))
    return family if embeds or (family.continues_text and is_causal(model)) else None


def _family_of(model: Any, folder: Path) -> Family:
    if (family := described_family(model, folder)) is None:
        name = type(model).__name__
        way_out = (
            "Convert it with llama.cpp's convert_hf_to_gguf.py, or fetch a publisher's BF16 file, and give that with "
            "--template. Or use --format auto."
        )
        if name.endswith("ForSequenceClassification"):
            cause = f"{name} is a reranker or a classifier, and qtool cannot write its head for llama.cpp by itself."
            if getattr(model.base_model, "pooler", None) is not None:
                way_out = "llama.cpp's converter drops its pooler, so a template would not help. Use --format auto."
        elif model.config.model_type in FAMILIES:
            cause = f"Of this model type qtool describes only language models and embedders, and {name} is neither."
        else:
            cause = f"qtool cannot write {name} for llama.cpp by itself."
            way_out += f" Language models and embedders of these model types need no template: {', '.join(FAMILIES)}."
        raise InputError(f"{cause} {way_out}")
    if fault := next((what for what, found in family.faults().items() if found), None):
        raise family.refusal(fault)
    return family


def _plain_place(family: Family, key: str, shape: tuple[int, ...]) -> TensorMapping | None:
    block = None
    known = _known_names(family.architecture)
    if within := _IN_A_BLOCK.fullmatch(key):
        block = int(within["block"])
        inner = within["inner"]
        if of_expert := _OF_AN_EXPERT.fullmatch(inner):
            role = f"ffn_{of_expert['side']}_exps"
            return TensorMapping(block, role, of_expert["suffix"], shape, int(of_expert["expert"]), family.experts)
        first_block_key = key.replace(f".{block}.", ".0.", 1)
        name = family.roles.get(inner.removesuffix(".weight")) or known.get_name(first_block_key, (".weight", ".bias"))
    else:
        name = known.get_name(key, (".weight", ".bias"))
    return TensorMapping(block, *parts_of(name)[1:], shape) if name else None


@cache
def _known_names(architecture: str) -> gguf.TensorNameMap:
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    return gguf.get_tensor_name_map(kind, 1)


def check_no_setting_is_lost(family: Family) -> None:
    """Before a file is written. One that an earlier release wrote opens whatever this would say of it."""
    if key := setting_that_matters(family.config, family.accounted_settings):
        raise family.refusal(f"the setting {key} = {family.config.to_dict()[key]}")
