"""Finds each of the source's tensors in a template, and each of the template's in the source. Any other is refused."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import gguf
from torch import Tensor

from qtool.common.errors import InputError, abridged
from qtool.common.progress import tracked
from qtool.model.pooling import is_embedder
from qtool.model.structure.outline import held_keys
from qtool.model.structure.skeleton import Skeleton
from qtool.outputs.gguf.agreement.settings import ROTARY_TENSORS, SettingsCheck
from qtool.outputs.gguf.agreement.tokenizer import TokenizerCheck
from qtool.outputs.gguf.purpose import SCORE_TENSOR
from qtool.outputs.gguf.reading import GgufCheckpoint, GgufModel
from qtool.outputs.gguf.template.converter_rules import is_taken_from_the_head, may_be_left_out, misplaced
from qtool.outputs.gguf.template.rows import Found, Matrix, match_matrices
from qtool.outputs.gguf.template.vectors import converters_change, match_bias, match_vector
from qtool.outputs.gguf.tensor_mapping import PLUS_ONE, TensorMapping, parts_of
from qtool.storage.checkpoint import Checkpoint

_FLOAT_KINDS = ("F32", "F16", "BF16")
_WAY_OUT = "Give a float GGUF of this very model, as llama.cpp's convert_hf_to_gguf.py writes with --outtype bf16."
_SHARED_WITH_THE_MODEL = re.compile(r"embed_tokens|shared_head\.head")
"""An MTP layer's copies of the model's tables, which a converter may leave out."""


@dataclass(frozen=True)
class Matching:
    template: GgufModel
    settings: SettingsCheck
    tokenizer: TokenizerCheck
    places: dict[str, TensorMapping]
    """By the model's key."""
    unplaced: list[str]
    """The keys of the tensors that llama.cpp needs no tensor for."""
    uncertain: list[str]
    """The keys whose place is right only for the values that they have now."""

    @property
    def unmatched(self) -> list[str]:
        """The names of the template's MTP layers, and of the tensors that a converter works out itself."""
        taken = {name for place in self.places.values() for name in place.names}
        return [name for name in self.template.tensors if name not in taken]


def open_template(path: Path) -> GgufModel:
    if not path.is_file():
        raise InputError(f"There is no file {path}. {_WAY_OUT}")
    template = GgufModel.open(path)
    if packed := sorted({tensor.kind for tensor in template.tensors.values()} - set(_FLOAT_KINDS)):
        raise InputError(f"The template {path} is quantized already, as {abridged(packed)}. {_WAY_OUT}")
    if template.value("general.architecture") in (None, "clip") or not template.tensors:
        raise InputError(f"The template {path} holds no language model. {_WAY_OUT}")
    return template


def match_template(template: GgufModel, skeleton: Skeleton, checkpoint: Checkpoint) -> Matching:
    """Checks the metadata first, since that takes no weights, and then one block at a time."""
    settings = SettingsCheck(template, skeleton, checkpoint.folder)
    _refuse_if(settings.depth_faults(), template, "is of another model:")
    tokenizer = TokenizerCheck(template, skeleton, checkpoint.folder)
    _refuse_if(tokenizer.vocabulary_faults(), template, "has another vocabulary than the source:")
    settings.complete()
    _refuse_if(settings.faults(), template, "has other settings than the source:")

    matcher = _Matcher(template, skeleton, checkpoint, settings.depth)
    found, unplaced = matcher.match_model()
    described = settings.description.places if settings.description else {}
    likely_names = {key: matcher.likely_name(key) for key in found}
    _refuse_if(misplaced(template, found, likely_names, described), template, "has another name or order for")
    matcher.match_mtp_layers()
    places = {key: each.place for key, each in found.items()}
    uncertain = [key for key, each in found.items() if not each.is_certain]
    return Matching(template, settings, tokenizer, places, unplaced, uncertain)


def check_nothing_is_left_out(checkpoint: GgufCheckpoint, skeleton: Skeleton) -> None:
    """Checks that a result's GGUF holds every tensor that its grade uses, and no other that llama.cpp would run.

    A folder of 0.4.0 kept beside the file whatever its template had in another form.
    """
    matcher = _Matcher(checkpoint.model, skeleton, checkpoint, len(skeleton.blocks))
    beside = [key for key in held_keys(skeleton.stored) if skeleton.stored[key] not in checkpoint.places]
    others = [name for file, name in checkpoint.other_tensors() if file is checkpoint.model and name != SCORE_TENSOR]
    depth = SettingsCheck(checkpoint.model, skeleton, checkpoint.folder).depth
    try:
        matcher.match(beside, [name for name in others if (parts_of(name)[0] or 0) < depth])
    except InputError as error:
        cause = str(error).removesuffix(_WAY_OUT).removeprefix("The template ")
        raise InputError(f"{cause}Its template was not of this model. Make it again from one that is.") from error


class _Matcher:
    def __init__(self, template: GgufModel, skeleton: Skeleton, checkpoint: Checkpoint, depth: int) -> None:
        self._template = template
        self._skeleton = skeleton
        self._checkpoint = checkpoint
        self._weights = skeleton.weights_in(checkpoint)
        self._depth = depth
        self._names_by_block: dict[int | None, list[str]] = {}
        for name in template.tensors:
            self._names_by_block.setdefault(parts_of(name)[0], []).append(name)
        kinds = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if kind in gguf.MODEL_TENSORS}
        self._is_known = template.architecture in kinds
        self._name_map = gguf.get_tensor_name_map(kinds.get(template.architecture, gguf.MODEL_ARCH.LLAMA), depth)

    def likely_name(self, key: str) -> str | None:
        """Returns the name that the gguf package gives a tensor. Llama's names serve for a newer model's matrices."""
        if not self._is_known and key.removesuffix(".weight") not in self._skeleton.layers:
            return None
        spellings = (key, self._skeleton.stored[key], key.replace("language_model.", ""))
        return next(filter(None, (self._name_map.get_name(each, (".weight", ".bias")) for each in spellings)), None)

    def match_model(self) -> tuple[dict[str, Found], list[str]]:
        """Returns the places by key, in the model's order, and the keys that need none."""
        skeleton = self._skeleton
        keys = dict.fromkeys(held_keys({key: skeleton.stored[key] for key in skeleton.text_keys}))
        numbered = [block for block in skeleton.blocks if block[-1].isdigit() and len(self._names_by_block) > 1]
        found: dict[str, Found] = {}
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
            shape = specs[name].shape
            rows = specs[name].nbytes // specs[name].dtype.itemsize // shape[-1]
            blank = TensorMapping(None, "", "", (rows, shape[-1]))
            matrices[name] = Matrix(blank, partial(lambda name: read(name).flatten(0, -2), name), None)
        found = match_matrices(self._template, names, matrices)
        for name in (name for name in own if name not in found):
            free = _free(names, found.values())
            tries = (match_vector(self._template, free, read(name), change, None) for change in (None, PLUS_ONE))
            if vector := next(filter(None, tries), None):
                found[name] = vector
        lacking = [name for name in own if name not in found and not _SHARED_WITH_THE_MODEL.search(name)]
        self._refuse_leftovers(lacking, _free(names, found.values()))

    def match(self, keys: Sequence[str], names: Sequence[str]) -> dict[str, Found]:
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
            free = _free(names, found.values()) if values.is_floating_point() else []
            change = converters_change(self._skeleton.model, key)
            if vector := match_vector(template, free, values, change, self.likely_name(key)):
                found[key] = vector
        lacking = [key for key in keys if key not in found and not self._may_be_left_out(key)]
        self._refuse_leftovers(lacking, [name for name in _free(names, found.values()) if not self._is_derived(name)])
        return found

    def _matrix(self, key: str) -> Matrix:
        layer = self._skeleton.layers[key.removesuffix(".weight")]
        blank = TensorMapping(None, "", "", self._skeleton.shapes[key], is_conv1d=layer.transposed)
        blank = replace(blank, expert=int(layer.name.split(".")[-2])) if layer.expert else blank

        def read() -> Tensor:
            return layer.oriented(self._weights(key))

        return Matrix(blank, read, self.likely_name(key), layer.kind != "linear", key in self._skeleton.tied_keys)

    def _may_be_left_out(self, key: str) -> bool:
        model = self._skeleton.model
        embeds = is_embedder(self._checkpoint.folder) or model.base_model is model
        return may_be_left_out(key, self._skeleton, self._weights, self._template, embeds=embeds)

    def _is_derived(self, name: str) -> bool:
        """The rotary tensors have been checked with the settings."""
        return name in ROTARY_TENSORS or is_taken_from_the_head(self._template, name, self._skeleton, self._weights)

    def _refuse_leftovers(self, keys: Sequence[str], names: Sequence[str]) -> None:
        """`keys` are the source's tensors that were not found, and `names` the template's that hold none of them."""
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


def _free(names: Sequence[str], found: Iterable[Found]) -> list[str]:
    taken = {name for each in found for name in each.place.names}
    return [name for name in names if name not in taken]


def _refuse_if(faults: Sequence[str], template: GgufModel, what: str) -> None:
    if faults:
        raise InputError(f"The template {template.paths[0]} {what} {abridged(faults)}. {_WAY_OUT}")
