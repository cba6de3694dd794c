"""Presents a base model and an adapter as one source. Tensors are merged as they are read, with no copy on disk."""

import re
import shutil
import tempfile
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.models.auto import modeling_auto

from qtool.common.errors import InputError, MachineError
from qtool.model.adapters.lora import WeightUpdate, changes_of
from qtool.model.layers import find_layers, qualified
from qtool.model.structure.architecture import read_model
from qtool.model.structure.names import Names
from qtool.model.structure.unstacking import unstack_experts
from qtool.storage.adapter import Adapter, open_adapter
from qtool.storage.adapter_files import gather_side_files
from qtool.storage.checkpoint import CONFIG_FILE, Checkpoint, Spec, main_dtype, write_json
from qtool.storage.disk import checksum
from qtool.storage.model_config import ModelConfig
from qtool.storage.source import HoldsAdapter, Source, folder_files, open_source

_TASK_HEADS = ("score.weight", "classifier.weight", "out_proj.weight")
_CLASSES_BY_TASK = {
    "SEQ_CLS": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    "TOKEN_CLS": modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    "QUESTION_ANS": modeling_auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES,
}


@dataclass(frozen=True)
class _Merged(Checkpoint):
    """A checkpoint that merges an adapter into each tensor on read. Its folder has the config and other files."""

    base: Checkpoint
    merges: Mapping[str, Callable[[], Tensor]]

    def read(self, name: str, index: int | None = None, *, mapped: bool = False) -> Tensor:
        if name not in self.merges:
            return self.base.read(name, index, mapped=mapped)
        tensor = self.merges[name]().to(self.specs[name].dtype)
        return tensor if index is None else tensor[index]

    def stored_places(self, name: str) -> list[tuple[Path, str]]:
        return self.base.stored_places(name) if name in self.base.specs else []

    @property
    def weight_files(self) -> list[str]:
        return self.base.weight_files


@dataclass(frozen=True, kw_only=True)
class _AdaptedSource(Source):
    base: Source
    lora: Adapter

    @property
    def unadapted(self) -> Source:
        return self.base

    @property
    def identity(self) -> object:
        (weights,) = self.lora.checkpoint.weight_files
        return [self.base.identity, self.lora.config, checksum(self.lora.checkpoint.folder / weights)]


def open_model(
    name: str | Path,
    revision: str | None = None,
    *,
    adapter: str | None = None,
    adapter_revision: str | None = None,
    included: Sequence[str] = (),
    trusted: bool = False,
) -> Source:
    """Opens a full model, an adapter whose config names its base, or a base model with a separate `adapter`."""
    if adapter:
        lora = open_adapter(adapter, adapter_revision, included)
        return _adapted(open_source(name, revision, beside_an_adapter=True), lora, included, trusted)
    with suppress(HoldsAdapter):
        return open_source(name, revision, included)
    lora = open_adapter(str(name), revision, included)
    base_name = lora.config.get("base_model_name_or_path")
    advice = f"Give the base as the source, with --adapter {name}."
    if not base_name:
        raise InputError(f"The adapter {name} does not name its base model. {advice}")
    try:
        base = open_source(base_name, None if Path(base_name).exists() else lora.config.get("revision"))
    except (InputError, MachineError) as error:
        raise type(error)(f"Cannot open the adapter's base, {base_name}. {error} {advice}") from error
    return _adapted(base, lora, included, trusted)


def _adapted(base: Source, lora: Adapter, included: Sequence[str], trusted: bool) -> Source:
    if base.is_bare:
        raise InputError(f"{base.name} is a bare weights file. An adapter needs its base model's folder.")
    folder = Path(tempfile.mkdtemp(prefix="qtool-"))
    try:
        left_out = gather_side_files(base, lora, included, folder)
        side_files = folder_files(folder)
        checkpoint = _merged(base, lora, folder, trusted)
    except BaseException:
        shutil.rmtree(folder)
        raise
    source = _AdaptedSource(
        name=base.name,
        revision=base.revision,
        checkpoint=checkpoint,
        sizes=base.sizes | side_files,
        side_files=sorted(side_files),
        left_out=left_out,
        downloads=base.downloads,
        notes=base.notes,
        adapter=lora.name,
        adapter_revision=lora.revision,
        private_notes=[_note_on_the_merge(base, lora)],
        base=base,
        lora=lora,
    )
    weakref.finalize(checkpoint, shutil.rmtree, folder, ignore_errors=True)
    return source


def _note_on_the_merge(base: Source, lora: Adapter) -> str:
    note = f"The float model is {base.name} with the adapter {lora.name} merged in."
    trained_on = lora.config.get("base_model_name_or_path")
    if not trained_on or base.name in (trained_on, str(Path(trained_on).expanduser().resolve())):
        return note
    return f"{note} The adapter says that it was trained on {trained_on}: check that the two are one model."


def _merged(base: Source, lora: Adapter, folder: Path, trusted: bool) -> _Merged:
    changes = changes_of(lora)
    config = _merged_config(base, lora, changes, trusted)
    write_json(folder / CONFIG_FILE, config.settings)
    model = read_model(folder, trusted=trusted)
    names = Names(model, unstack_experts(model))
    loaded = names.as_loaded(base.checkpoint)
    stored = names.stored(loaded.specs)
    layers = find_layers(model)
    shapes = {key: tuple(tensor.shape) for key, tensor in model.state_dict().items()}
    changes = _by_model_key(changes, names, model, lora)
    specs = dict(loaded.specs)
    merges = {}
    originals = dict(stored)
    for follower, leader in model.all_tied_weights_keys.items():
        if shared := stored.get(leader) or stored.get(follower):
            originals = {leader: shared, follower: shared} | originals
        if not _stay_tied(changes.get(leader), changes.get(follower)):
            write_json(folder / CONFIG_FILE, config.with_text_settings(tie_word_embeddings=False).settings)
            for key in (leader, follower):
                changes.setdefault(key, WeightUpdate(lora, key))
        elif leader in changes:  # one tensor serves both
            changes.pop(follower, None)
            specs.pop(stored.get(follower, ""), None)
    for key, change in changes.items():
        layer = layers.get(key.removesuffix(".weight"))
        transposed = layer is not None and layer.transposed
        original = originals.get(key)
        starts_right = "whole" in change.parts or (original and loaded.specs[original].shape == shapes[key])
        if not (starts_right and change.fits(shapes[key], transposed=transposed)):
            raise lora.refusal(f"its change to {key} does not fit {base.name}, which may not be its base")
        name = stored.get(key, key)
        specs[name] = Spec(loaded.specs[original].dtype if original else main_dtype(loaded.specs), shapes[key])
        merges[name] = partial(change.apply, partial(loaded.read, original or ""), transposed=transposed)
    files = dict.fromkeys(specs, lora.checkpoint.weight_files[0]) | loaded.files
    return _Merged(folder, specs, files, loaded, merges)


def _by_model_key(changes: dict[str, WeightUpdate], names: Names, model: Any, lora: Adapter) -> dict[str, WeightUpdate]:
    """Maps an adapter's keys to the model's, across renamings in transformers and multimodal wrappers."""
    keys = model.state_dict().keys()
    renamed = {old: key for key, old in names.stored([key for key in changes if key not in keys]).items()}
    decoder = next((name for name, module in model.named_modules() if module is model.get_decoder()), "")
    for old in (key for key in changes if key not in keys and key not in renamed):
        within_the_decoder = re.sub(r"^(model\.)?(language_model\.)?", "", old)
        if (key := qualified(decoder, within_the_decoder)) not in keys:
            raise lora.refusal(f"the base model has no {old}, and may not be its base")
        renamed[old] = key
    return {renamed.get(key, key): change for key, change in changes.items()}


def _stay_tied(leader: WeightUpdate | None, follower: WeightUpdate | None) -> bool:
    """True if a tied embedding and head are still equal with the adapter. Updating only one unties them."""
    if leader and set(leader.parts) - {"whole"} == {"tokens"}:  # peft shares trainable tokens with the head
        return follower is None or set(follower.parts) <= {"whole", "tokens"}
    if leader is None or follower is None:
        return leader is follower
    if set(leader.parts) | set(follower.parts) != {"whole"}:
        return False
    read = leader.adapter.checkpoint.read
    return torch.equal(read(leader.parts["whole"]), read(follower.parts["whole"]))


def _merged_config(base: Source, lora: Adapter, changes: dict[str, WeightUpdate], trusted: bool) -> ModelConfig:
    """Returns the merged model's config, with the adapter's task head and any enlarged vocabulary."""
    config = dict(ModelConfig.read(base.folder).without_quantization().settings)
    replaced = {key: change.shape("whole") for key, change in changes.items() if "whole" in change.parts}
    if classes := _CLASSES_BY_TASK.get(str(lora.config.get("task_type"))):
        if config.get("model_type") not in classes:
            raise lora.refusal(f"transformers has no {lora.config['task_type']} class for its base")
        config["architectures"] = [classes[config["model_type"]]]
        heads = [shape[0] for key, shape in replaced.items() if key.endswith(_TASK_HEADS)]
        if heads and min(heads) != len(config.get("id2label") or ()):
            labels = {str(index): f"LABEL_{index}" for index in range(min(heads))}
            config |= {"id2label": labels, "label2id": {label: int(index) for index, label in labels.items()}}
    model = read_model(base.folder, trusted=trusted)
    embedding = model.get_input_embeddings()
    name = next((name for name, module in model.named_modules() if module is embedding), "").rpartition(".")[2]
    rows = next((shape[0] for key, shape in replaced.items() if key.endswith(f"{name}.weight")), None) if name else None
    merged = ModelConfig(config)
    return merged.with_text_settings(vocab_size=rows) if rows and rows != len(embedding.weight) else merged
