"""Maps a transformers model to llama.cpp's tensors and settings. Refuses one that it would compute differently."""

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
from qtool.outputs.gguf.families.catalog import FAMILIES, WRAPPERS
from qtool.outputs.gguf.families.family import Family, Settings, first_fault
from qtool.outputs.gguf.tensor_mapping import TensorMapping, parse_name

_BLOCK_KEY = re.compile(r"(?:model\.layers|encoder\.layer)\.(?P<block>\d+)\.(?P<inner>.+)")
_EXPERT_KEY = re.compile(r".*experts\.(?P<expert>\d+)\.(?P<side>gate|up|down)_proj(?P<suffix>\.\w+)")


@dataclass(frozen=True)
class Translation:
    family: Family
    mappings: dict[str, TensorMapping]
    """The GGUF mapping of each tensor, by the model's key. Towers and other parts that the file omits have none."""
    added_tensors: dict[str, Tensor]

    @property
    def settings(self) -> Settings:
        """The family's GGUF settings, with the MLP's width taken from the tensors: some configs only imply it."""
        settings = self.family.settings()
        widths = [each.columns for each in self.mappings.values() if each.role + each.suffix == "ffn_down.weight"]
        if widths:
            settings["feed_forward_length"] = widths if len(set(widths)) > 1 else widths[0]
        return settings


def translated_as(family: Family, model: Any, keys: Iterable[str]) -> Translation:
    decoder = model if model.base_model is model else model.get_decoder()
    modules = {module: name for name, module in model.named_modules()}
    prefixes = {modules[decoder]: "model" if family.continues_text else ""}
    if decoder is not model:
        prefixes[modules[model.get_output_embeddings()]] = "lm_head"
    shapes = {key: tuple(tensor.shape) for key, tensor in model.state_dict().items()}
    mappings = {}
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for key in keys:
        prefix = next((prefix for prefix in prefixes if is_within(key, prefix)), None)
        is_needed = key in parameters or key.endswith(family.needed_buffers)
        if is_needed and prefix is not None and not any(is_within(key, part) for part in family.unused_modules):
            plain_key = qualified(prefixes[prefix], key.removeprefix(prefix).removeprefix("."))
            mappings[key] = mapping_of(family, plain_key, shapes[key])
    return Translation(family, mappings, family.added_tensors(decoder))


def mapping_of(family: Family, key: str, shape: tuple[int, ...]) -> TensorMapping:
    """Returns the GGUF mapping of one tensor, given the key that it would have in a text-only model."""
    mapping = _plain_mapping(family, key, shape)
    if mapping is None or (mapping.suffix == ".bias" and mapping.role not in family.biased_roles):
        raise family.refusal(f"the tensor {key}")
    return family.adjusted(mapping)


def described_family(model: Any, folder: Path) -> Family | None:
    """Returns qtool's built-in GGUF description of a language model or an embedder, or None if it has none."""
    config = model.config.get_text_config()
    is_known = config.model_type in FAMILIES and model.config.model_type in (config.model_type, *WRAPPERS)
    if not is_known or model.is_remote_code():
        return None
    family = FAMILIES[config.model_type](config)
    embeds = model.base_model is model and (not family.continues_text or is_embedder(folder))
    return family if embeds or (family.continues_text and is_causal(model)) else None


def translated(model: Any, keys: Iterable[str], folder: Path) -> Translation:
    """Maps the tensors with these `keys` to GGUF. `model` must have its experts unstacked; `folder` has its config."""
    if (family := described_family(model, folder)) is None:
        name = type(model).__name__
        advice = (
            "Convert it with llama.cpp's convert_hf_to_gguf.py, or fetch a publisher's BF16 file, and give that with "
            "--template. Or use --format auto."
        )
        if name.endswith("ForSequenceClassification"):
            cause = f"{name} is a reranker or a classifier, and qtool cannot write its head for llama.cpp by itself."
            if getattr(model.base_model, "pooler", None) is not None:
                advice = "llama.cpp's converter drops its pooler, so a template would not help. Use --format auto."
        elif model.config.model_type in FAMILIES:
            cause = f"For this model type qtool writes only language models and embedders, and {name} is neither."
        else:
            cause = f"qtool cannot write {name} for llama.cpp by itself."
            advice += f" Language models and embedders of these model types need no template: {', '.join(FAMILIES)}."
        raise InputError(f"{cause} {advice}")
    if fault := first_fault(family.faults()):
        raise family.refusal(fault)
    return translated_as(family, model, keys)


def _plain_mapping(family: Family, key: str, shape: tuple[int, ...]) -> TensorMapping | None:
    block = None
    known = _known_names(family.architecture)
    if within := _BLOCK_KEY.fullmatch(key):
        block = int(within["block"])
        inner = within["inner"]
        if of_expert := _EXPERT_KEY.fullmatch(inner):
            role = f"ffn_{of_expert['side']}_exps"
            return TensorMapping(block, role, of_expert["suffix"], shape, int(of_expert["expert"]), family.experts)
        first_block_key = key.replace(f".{block}.", ".0.", 1)
        name = family.roles.get(inner.removesuffix(".weight")) or known.get_name(first_block_key, (".weight", ".bias"))
    else:
        name = known.get_name(key, (".weight", ".bias"))
    return TensorMapping(block, *parse_name(name)[1:], shape) if name else None


@cache
def _known_names(architecture: str) -> gguf.TensorNameMap:
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    return gguf.get_tensor_name_map(kind, 1)
