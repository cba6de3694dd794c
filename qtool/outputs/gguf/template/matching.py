"""Which of the source's tensors each of a template's holds. A template of other weights is refused."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import gguf
from torch import Tensor

from qtool.common.errors import InputError, abridged
from qtool.common.progress import tracked
from qtool.model.structure.outline import Weights, held_keys
from qtool.model.structure.skeleton import Skeleton
from qtool.outputs.gguf.place import Place, parts_of
from qtool.outputs.gguf.reading import GgufModel
from qtool.outputs.gguf.template.rows import Found, Matrix, match_matrices, values_of
from qtool.outputs.gguf.template.vectors import is_made_from, match_bias, match_vector

_FLOAT_KINDS = ("F32", "F16", "BF16")
_LEAST_SHARE_MATCHED = 0.5
_WAY_OUT = "Give a float GGUF of this very model, as llama.cpp's convert_hf_to_gguf.py writes with --outtype bf16."


@dataclass
class Matching:
    template: GgufModel
    places: dict[str, Place] = field(default_factory=dict)
    """By the model's key."""
    unplaced: list[str] = field(default_factory=list)
    """The keys of the decoder's other tensors. The file has the template's own form of them, if it needs one."""
    uncertain: list[str] = field(default_factory=list)
    """The keys whose place is right only for the values that they have now."""

    @property
    def unmatched(self) -> list[str]:
        """The names of the template's tensors that hold nothing of the model as it is."""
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


def match_template(template: GgufModel, skeleton: Skeleton, weights: Weights) -> Matching:
    """A block at a time, and within it a tensor at a time."""
    matching = Matching(template)
    keys = dict.fromkeys(held_keys({key: skeleton.stored[key] for key in skeleton.text_keys}))
    numbers = {name: parts_of(name)[0] for name in template.tensors}
    by_block = {
        int(block.rpartition(".")[2]): skeleton.keys_of(block) for block in skeleton.blocks if block[-1].isdigit()
    }
    known = _name_map(template, len(by_block))
    for number, own in tracked("Matching the template", list(by_block.items())):
        names = [name for name in numbers if numbers[name] == number]
        _match(matching, skeleton, weights, [key for key in own if key in keys], names, known)
    rest = [key for key in keys if key not in matching.places and key not in matching.unplaced]
    _match(matching, skeleton, weights, rest, [name for name in numbers if numbers[name] is None], known)
    sizes = {key: math.prod(shape) for key, shape in skeleton.shapes.items() if key in keys}
    if sum(sizes.get(key, 0) for key in matching.places) < _LEAST_SHARE_MATCHED * sum(sizes.values()):
        raise _of_other_weights(template, matching.unplaced)
    matching.places = {key: matching.places[key] for key in keys if key in matching.places}
    return matching


def _match(
    matching: Matching,
    skeleton: Skeleton,
    weights: Weights,
    keys: Sequence[str],
    names: Sequence[str],
    known: gguf.TensorNameMap | None,
) -> None:
    template, layers = (
        matching.template,
        {layer.weight_key: layer for layer in map(skeleton.layers.get, _modules(keys)) if layer},
    )

    def likely_name(key: str) -> str | None:
        spellings = (key, skeleton.stored[key], key.replace("language_model.", ""))
        found = (known.get_name(each, (".weight", ".bias")) for each in spellings) if known else ()
        return next(filter(None, found), None)

    def rows_of(key: str) -> Tensor:
        return layers[key].oriented(weights(key))

    matrices = {}
    for key, layer in layers.items():
        blank = Place(None, "", "", skeleton.shapes[key], is_conv1d=layer.transposed)
        blank = replace(blank, expert=int(layer.name.split(".")[-2])) if layer.expert else blank
        matrices[key] = Matrix(blank, partial(rows_of, key), likely_name(key), is_table=layer.kind != "linear")
    found = match_matrices(template, names, matrices)
    for key in (key for key in keys if key not in layers):
        of_weight = found.get(f"{key.removesuffix('.bias')}.weight") if key.endswith(".bias") else None
        if of_weight and len(of_weight.place.shape) == 2 and (bias := match_bias(template, weights(key), of_weight)):
            found[key] = bias
    for key in (key for key in keys if key not in layers and key not in found):
        values = weights(key)
        if values.is_floating_point() and (
            vector := match_vector(template, _free(names, found.values()), values, likely_name(key))
        ):
            found[key] = vector
    unplaced, free = [key for key in keys if key not in found], _free(names, found.values())
    if foreign := [key for key in unplaced if _has_other_values(template, free, weights(key), key in layers)]:
        raise _of_other_weights(template, foreign)
    matching.places |= {key: each.place for key, each in found.items()}
    matching.uncertain += [key for key, each in found.items() if not each.is_certain]
    matching.unplaced += unplaced


def _modules(keys: Iterable[str]) -> Iterable[str]:
    return (key.removesuffix(".weight") for key in keys if key.endswith(".weight"))


def _free(names: Sequence[str], found: Iterable[Found]) -> list[str]:
    taken = {name for each in found for name in each.place.names}
    return [name for name in names if name not in taken]


def _has_other_values(template: GgufModel, free: Sequence[str], values: Tensor, is_a_layer: bool) -> bool:
    """Whether the template has a tensor that could be this one, and none that was made from it."""
    shapes = {name: template.tensors[name].shape for name in free}
    same_size = [name for name, shape in shapes.items() if math.prod(shape) == values.numel()]
    if not values.is_floating_point() or any(is_made_from(values_of(template, name), values) for name in same_size):
        return False
    return bool(same_size) or (
        is_a_layer and any(len(shape) > 1 and shape[-1] in values.shape for shape in shapes.values())
    )


def _of_other_weights(template: GgufModel, keys: Sequence[str]) -> InputError:
    return InputError(
        f"The template {template.paths[0]} has other weights than the source in {abridged(keys)}. {_WAY_OUT}"
    )


def _name_map(template: GgufModel, blocks: int) -> gguf.TensorNameMap | None:
    kinds = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
    kind = kinds.get(template.value("general.architecture"))
    return gguf.get_tensor_name_map(kind, blocks) if kind in gguf.MODEL_TENSORS else None
