"""Pairs the source's tensors with a GGUF template's by value, and refuses a template that is not of this model."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import gguf

from qtool.common.errors import InputError, abridged
from qtool.common.progress import tracked
from qtool.model.pooling import is_embedder
from qtool.model.structure.outline import held_keys
from qtool.model.structure.skeleton import Skeleton
from qtool.model.tokenizer import CannotFeed
from qtool.outputs.gguf.agreement.settings import ROTARY_TENSORS, SettingsCheck
from qtool.outputs.gguf.agreement.tokenizer import TokenizerCheck
from qtool.outputs.gguf.purpose import SCORE_TENSOR
from qtool.outputs.gguf.reading import GgufCheckpoint, GgufModel, TemplateFamily
from qtool.outputs.gguf.template.converter_rules import is_taken_from_the_head, may_be_left_out, wrongly_mapped
from qtool.outputs.gguf.template.rows import Matrix, TensorMatch, match_matrices
from qtool.outputs.gguf.template.vectors import converters_change, match_bias, match_vector
from qtool.outputs.gguf.tensor_mapping import PLUS_ONE, TensorMapping, parse_name, unused_names
from qtool.outputs.gguf.translation import Translation
from qtool.storage.checkpoint import Checkpoint
from qtool.storage.source import Source

_FLOAT_KINDS = ("F32", "F16", "BF16")
_ADVICE = "Give a float GGUF of this very model, as llama.cpp's convert_hf_to_gguf.py writes with --outtype bf16."
_SHARED_WITH_THE_MODEL = re.compile(r"embed_tokens|shared_head\.head")
"""Matches an MTP layer's copies of the embedding and the LM head, which a converter may leave out."""


@dataclass(frozen=True)
class Matching:
    template: GgufModel
    settings: SettingsCheck
    tokenizer: TokenizerCheck
    translation: Translation
    unmapped: list[str]
    """The keys of the model's tensors that llama.cpp does not need."""
    frozen_keys: frozenset[str]
    """The keys of the tensors whose values must not change: the unmapped ones, and those whose match is ambiguous."""


@dataclass(frozen=True)
class Template:
    """A float GGUF file that was given with --template, and the model that it must match."""

    path: Path
    source: Source
    skeleton: Skeleton
    checkpoint: Checkpoint

    @cached_property
    def matching(self) -> Matching:
        """The result of comparing the file with the model. It reads every weight, so it is computed on first use."""
        template = _open_template(self.path)
        self.source.fetch_weights()
        try:
            return _match_template(template, self.skeleton, self.checkpoint)
        except CannotFeed as error:
            cause = f"{self.source.name} has no tokenizer that loads, to check the template's vocabulary against."
            raise InputError(f"{cause} Add the tokenizer's files.") from error


def _open_template(path: Path) -> GgufModel:
    if not path.is_file():
        raise InputError(f"There is no file {path}. {_ADVICE}")
    template = GgufModel.open(path)
    if packed := sorted({tensor.kind for tensor in template.tensors.values()} - set(_FLOAT_KINDS)):
        raise InputError(f"The template {path} is quantized already, as {abridged(packed)}. {_ADVICE}")
    if template.value("general.architecture") in (None, "clip") or not template.tensors:
        raise InputError(f"The template {path} holds no language model. {_ADVICE}")
    return template


def _match_template(template: GgufModel, skeleton: Skeleton, checkpoint: Checkpoint) -> Matching:
    """Compares a template with the model: first the metadata, which needs no weights, then one block at a time."""
    settings = SettingsCheck(template, skeleton, checkpoint.folder)
    _refuse_if(settings.depth_faults(), template, "is of another model:")
    tokenizer = TokenizerCheck(template, skeleton, checkpoint.folder)
    _refuse_if(tokenizer.vocabulary_faults(), template, "has another vocabulary than the source:")
    settings.complete()
    _refuse_if(settings.faults(), template, "has other settings than the source:")

    matcher = _Matcher(template, skeleton, checkpoint, settings.depth)
    found, unmapped = matcher.match_model()
    described = settings.description.mappings if settings.description else {}
    likely_names = {key: matcher.likely_name(key) for key in found}
    _refuse_if(wrongly_mapped(template, found, likely_names, described), template, "has another name or order for")
    matcher.match_mtp_layers()
    translation = Translation(TemplateFamily(template), {key: each.mapping for key, each in found.items()}, {})
    uncertain = [key for key, each in found.items() if not each.is_certain]
    return Matching(template, settings, tokenizer, translation, unmapped, frozenset(unmapped + uncertain))


def check_nothing_is_left_out(checkpoint: GgufCheckpoint, skeleton: Skeleton) -> None:
    """Checks that a result's GGUF holds every tensor that its grade uses, and no other that llama.cpp would run.

    qtool 0.4.0 kept a tensor in a side file if the template had other values for it.
    """
    matcher = _Matcher(checkpoint.model, skeleton, checkpoint, len(skeleton.blocks))
    beside = [key for key in held_keys(skeleton.stored) if skeleton.stored[key] not in checkpoint.mappings]
    others = [name for file, name in checkpoint.other_tensors() if file is checkpoint.model and name != SCORE_TENSOR]
    depth = SettingsCheck(checkpoint.model, skeleton, checkpoint.folder).depth
    try:
        matcher.match(beside, [name for name in others if (parse_name(name)[0] or 0) < depth])
    except InputError as error:
        cause = str(error).removesuffix(_ADVICE).removeprefix("The template ")
        raise InputError(f"{cause}Its template was not of this model. Make it again from one that is.") from error


class _Matcher:
    def __init__(self, template: GgufModel, skeleton: Skeleton, checkpoint: Checkpoint, depth: int) -> None:
        self._template = template
        self._skeleton = skeleton
        self._checkpoint = checkpoint
        self._weights = skeleton.weights_in(checkpoint)
        self._depth = depth
        self._embeds = is_embedder(checkpoint.folder) or skeleton.model.base_model is skeleton.model
        self._names_by_block: dict[int | None, list[str]] = {}
        for name in template.tensors:
            self._names_by_block.setdefault(parse_name(name)[0], []).append(name)
        kinds = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if kind in gguf.MODEL_TENSORS}
        self._is_known = template.architecture in kinds
        self._name_map = gguf.get_tensor_name_map(kinds.get(template.architecture, gguf.MODEL_ARCH.LLAMA), depth)

    def likely_name(self, key: str) -> str | None:
        """Returns the gguf package's name for a tensor. For an unknown architecture, matrices get Llama's names."""
        if not self._is_known and key.removesuffix(".weight") not in self._skeleton.layers:
            return None
        spellings = (key, self._skeleton.stored[key], key.replace("language_model.", ""))
        return next(filter(None, (self._name_map.get_name(each, (".weight", ".bias")) for each in spellings)), None)

    def match_model(self) -> tuple[dict[str, TensorMatch], list[str]]:
        """Returns the match for each of the model's tensors, in the model's order, and the keys that need none."""
        skeleton = self._skeleton
        keys = dict.fromkeys(held_keys({key: skeleton.stored[key] for key in skeleton.text_keys}))
        numbered = [block for block in skeleton.blocks if block[-1].isdigit() and len(self._names_by_block) > 1]
        found: dict[str, TensorMatch] = {}
        for block in tracked("Matching the template", numbered):
            own = [key for key in skeleton.keys_of(block) if key in keys]
            found |= self.match(own, self._names_by_block.get(int(block.rpartition(".")[2]), []))
        in_blocks = {key for block in numbered for key in skeleton.keys_of(block)}
        found |= self.match([key for key in keys if key not in in_blocks], self._names_by_block.get(None, []))
        return {key: found[key] for key in keys if key in found}, [key for key in keys if key not in found]

    def match_mtp_layers(self) -> None:
        """Compares the MTP layers, where both the template and the source have some."""
        blocks = (block for block in self._names_by_block if block is not None and block >= self._depth)
        names = [name for block in blocks for name in self._names_by_block[block]]
        specs = self._checkpoint.specs
        unloaded = specs.keys() - self._skeleton.stored.values()
        own = [name for name in specs if name in unloaded and _is_of_an_mtp_layer(name, self._depth)]
        if not (names and own):
            return
        read = self._checkpoint.read_finite
        matrices = {}
        for name in (name for name in own if len(specs[name].shape) > 1):
            *outer, columns = specs[name].shape
            blank = TensorMapping(None, "", "", (math.prod(outer), columns))
            matrices[name] = Matrix(blank, partial(lambda name: read(name).flatten(0, -2), name), None)
        found = match_matrices(self._template, names, matrices)
        for name in (name for name in own if name not in found):
            free = _free(names, found)
            tries = (match_vector(self._template, free, read(name), change, None) for change in (None, PLUS_ONE))
            if vector := next(filter(None, tries), None):
                found[name] = vector
        lacking = [name for name in own if name not in found and not _SHARED_WITH_THE_MODEL.search(name)]
        self._refuse_leftovers(lacking, _free(names, found))

    def match(self, keys: Sequence[str], names: Sequence[str]) -> dict[str, TensorMatch]:
        template = self._template
        layers = self._skeleton.layers
        is_a_layer = {key: key.endswith(".weight") and key.removesuffix(".weight") in layers for key in keys}
        found = match_matrices(template, names, {key: self._matrix(key) for key in keys if is_a_layer[key]})
        for key in (key for key in keys if key.endswith(".bias")):
            of_weight = found.get(f"{key.removesuffix('.bias')}.weight")
            if of_weight and (bias := match_bias(template, self._weights(key), of_weight)):
                found[key] = bias
        # A layer with one output may be stored as a vector.
        vectors = (key for key in keys if not is_a_layer[key] or self._skeleton.shapes[key][0] == 1)
        for key in (key for key in vectors if key not in found):
            values = self._weights(key)
            free = _free(names, found) if values.is_floating_point() else []
            change = converters_change(self._skeleton.model, key)
            if vector := match_vector(template, free, values, change, self.likely_name(key)):
                found[key] = vector
        context = self._skeleton, self._weights, template
        lacking = [key for key in keys if key not in found and not may_be_left_out(key, *context, embeds=self._embeds)]
        spare = (name for name in _free(names, found) if name not in ROTARY_TENSORS)  # checked with the settings
        self._refuse_leftovers(lacking, [name for name in spare if not is_taken_from_the_head(name, *context)])
        return found

    def _matrix(self, key: str) -> Matrix:
        layer = self._skeleton.layers[key.removesuffix(".weight")]
        expert = int(layer.name.split(".")[-2]) if layer.expert else None
        blank = TensorMapping(None, "", "", self._skeleton.shapes[key], expert, is_conv1d=layer.transposed)
        is_tied = key in self._skeleton.tied_keys
        is_embedding = layer.kind != "linear"
        return Matrix(blank, lambda: layer.oriented(self._weights(key)), self.likely_name(key), is_embedding, is_tied)

    def _refuse_leftovers(self, keys: Sequence[str], names: Sequence[str]) -> None:
        """Raises an error if any of the source's tensors (`keys`) or of the template's (`names`) is left unmatched."""
        template = self._template
        zeros = [name for name in names[:8] if keys and not template.whole_tensor(name).any()]
        _refuse_if(zeros, template, "may be an unfinished download. It has only zeros in")
        _refuse_if(keys if names else [], template, "has other weights than the source in")
        _refuse_if(keys, template, "lacks the source's")
        _refuse_if(names, template, "has tensors that the source lacks:")


def _is_of_an_mtp_layer(name: str, depth: int) -> bool:
    numbered = re.search(r"\blayers\.(\d+)\.", name)
    is_past_the_last = numbered is not None and int(numbered[1]) >= depth
    return (is_past_the_last or bool(re.search(r"\bmtp", name))) and not name.endswith("inv_freq")


def _free(names: Sequence[str], found: Mapping[str, TensorMatch]) -> list[str]:
    return unused_names(names, (each.mapping for each in found.values()))


def _refuse_if(faults: Sequence[str], template: GgufModel, what: str) -> None:
    if faults:
        raise InputError(f"The template {template.paths[0]} {what} {abridged(faults)}. {_ADVICE}")
