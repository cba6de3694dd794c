"""A transformers model with its parameters on meta, matched against a checkpoint's headers."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM

from qtool.errors import InputError, abridged, first_line
from qtool.model.block import Block
from qtool.model.layers import find_layers, is_within
from qtool.model.names import stored_names
from qtool.model.outline import Outline, Weights
from qtool.numeric.format import FLOAT_DTYPES
from qtool.storage.checkpoint import CONFIG_FILE, Checkpoint, Header, dtype_name, read_json


@dataclass(frozen=True)
class Skeleton(Outline):
    model: Any

    @property
    def max_positions(self) -> int | None:
        positions = getattr(self.model.config.get_text_config(), "max_position_embeddings", None)
        return positions if positions and positions > 0 else None

    @property
    def vocabulary(self) -> int:
        return len(self.model.get_input_embeddings().weight)

    def name_of(self, module: nn.Module) -> str:
        return next(name for name, candidate in self.model.named_modules() if candidate is module)

    def load_block(self, name: str, weights: Weights, device: torch.device) -> Block:
        return Block(name, self.model.get_submodule(name), {key: weights(key).to(device) for key in self.keys_of(name)})

    def with_blocks(self, blocks: list[str]) -> "Skeleton":
        return replace(self, blocks=blocks)

    def as_one_block(self) -> "Skeleton":
        """For a model whose blocks cannot be run apart."""
        decoder = self.model.get_decoder()
        return self.with_blocks([self.name_of(self.model.base_model if decoder is self.model else decoder)])

    def runnable(self, device: torch.device, dtype: torch.dtype) -> "Skeleton":
        """A twin to compute with. Its parameters are a single NaN, so a weight that was not supplied shows."""
        model = empty_model(self.model.config, dtype)
        absent = torch.full((), torch.nan, dtype=dtype, device=device)
        for module in model.modules():
            for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                setattr(module, name, nn.Parameter(absent.expand(parameter.shape), requires_grad=False))
        return replace(self, model=model.to(device))


def read_config(folder: Path) -> Any:
    """The model's config, less anything about quantization."""
    settings = read_json(folder / CONFIG_FILE)
    settings.pop("quantization_config", None)
    try:
        config = type(AutoConfig.for_model(settings.get("model_type"))).from_dict(settings)
    except Exception as error:  # each architecture validates its config in its own way
        raise InputError(
            f"transformers cannot read {folder / CONFIG_FILE} (model type '{settings.get('model_type')}'): "
            f"{first_line(error)[:120]}. Mend the file or upgrade transformers; qtool runs no code from a repository."
        ) from error
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        raise InputError(f"A '{config.model_type}' model is not a causal language model, the one kind qtool takes.")
    return config


def empty_model(config: Any, dtype: torch.dtype) -> Any:
    try:
        with init_empty_weights(include_buffers=False):
            return AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=dtype).eval()
    except Exception as error:  # the model's own constructor, on the user's config
        raise InputError(f"transformers cannot build a model from this config: {first_line(error)}.") from error


def build_skeleton(config: Any, names: Iterable[str]) -> Skeleton:
    """The model that `config` describes, given the names of the float checkpoint's tensors."""
    model = empty_model(config, torch.float32)
    stored = stored_names(model, names)
    duplicates = {}
    for follower, leader in model.all_tied_weights_keys.items():
        if follower in stored and leader in stored and stored[follower] != stored[leader]:
            duplicates[stored[follower]] = stored[leader]
        if held := stored.get(leader, stored.get(follower)):
            stored[leader] = stored[follower] = held
    shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters(remove_duplicate=False)}
    if missing := [name for name in shapes if name not in stored]:
        raise InputError(
            f"The checkpoint has no weights for {abridged(missing)}, which {type(model).__name__} needs. "
            f"Check that it is a whole causal language model, and that {CONFIG_FILE} belongs to it."
        )
    layers = find_layers(model, model.get_output_embeddings())
    ordered = {key: stored[key] for key in model.state_dict() if key in stored}
    skeleton = Skeleton(layers, shapes, _find_blocks(model), ordered, duplicates, model)
    return skeleton if skeleton.blocks else skeleton.as_one_block()


def float_skeleton(checkpoint: Checkpoint, *, compare_ties: bool) -> Skeleton:
    """The skeleton of a float checkpoint. Tied tensors that are stored twice count as equal unless compared."""
    if "quantization_config" in read_json(checkpoint.folder / CONFIG_FILE):
        raise InputError(f"The model in {checkpoint.folder} is already quantized. Start from its float checkpoint.")
    config = read_config(checkpoint.folder)
    skeleton = build_skeleton(config, checkpoint.specs)
    pairs = skeleton.duplicates.items() if compare_ties else ()
    if any(not torch.equal(checkpoint.read(one), checkpoint.read(other)) for one, other in pairs):
        # transformers also believes the tensors over the flag.
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        skeleton = build_skeleton(config, checkpoint.specs)
    _check_parameters(skeleton, checkpoint.specs)
    return skeleton


def _check_parameters(skeleton: Skeleton, specs: Header) -> None:
    for key, parameter in skeleton.model.named_parameters():
        name = skeleton.stored[key]
        spec = specs[name]
        if spec.shape != tuple(parameter.shape):
            raise InputError(
                f"{name} is {list(spec.shape)}, but {CONFIG_FILE} calls for {list(parameter.shape)}. "
                "Use the config that was saved with these weights."
            )
        if parameter.is_floating_point() and spec.dtype not in FLOAT_DTYPES:
            raise InputError(f"{name} is {dtype_name(spec.dtype)}. Start from the bf16, fp16 or fp32 checkpoint.")


def _find_blocks(model: Any) -> list[str]:
    block_types = model._no_split_modules or ()
    lists = [module for module in model.get_decoder().modules() if isinstance(module, nn.ModuleList)]
    listed = {id(member) for members in lists for member in members}
    blocks: list[str] = []
    for name, module in model.named_modules():
        nested = bool(blocks) and is_within(name, blocks[-1])
        if id(module) in listed and type(module).__name__ in block_types and not nested:
            blocks.append(name)
    return blocks
