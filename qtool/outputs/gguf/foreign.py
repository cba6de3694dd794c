"""A GGUF file of anyone's making, seen as a quantized form of a float model."""

from dataclasses import replace
from pathlib import Path

import gguf
import torch

from qtool.common.errors import InputError
from qtool.model.layers import Layer
from qtool.model.structure.outline import Weights, held_keys
from qtool.model.structure.skeleton import Skeleton
from qtool.numeric.format import Format
from qtool.numeric.ggml_types import BF16
from qtool.outputs.gguf.agreement.settings import ROTARY_TENSORS
from qtool.outputs.gguf.layout import Gguf
from qtool.outputs.gguf.purpose import SCORE_TENSOR
from qtool.outputs.gguf.reading import GgufCheckpoint, GgufModel
from qtool.outputs.gguf.tensor_mapping import TensorMapping
from qtool.outputs.gguf.translation import translated
from qtool.outputs.written import Written
from qtool.storage.checkpoint import Checkpoint, Spec
from qtool.storage.derived import Derivation, derive


class ForeignGguf:
    def __init__(self, path: Path, skeleton: Skeleton, weights: Weights, folder: Path) -> None:
        """The other arguments are the float model's."""
        self._model = GgufModel.open(path)
        stored = dict(skeleton.stored)
        if "output.weight" in self._model.tensors and skeleton.continues_text:  # the file may have untied the head
            head = f"{skeleton.name_of(skeleton.model.get_output_embeddings())}.weight"
            stored[head] = head if list(stored.values()).count(stored[head]) > 1 else stored[head]
        translation = translated(skeleton.model, held_keys(stored), folder)
        self._translation = translation
        if (found := self._model.value("general.architecture")) != translation.family.architecture:
            raise InputError(
                f"{path} holds a {found} model, and the float model is a {translation.family.architecture}. "
                "Give the one that it was made from with --against."
            )
        places = {key: self._as_cut(place) for key, place in translation.places.items()}
        unread = [name for name in self._model.tensors if self._is_never_read(name)]
        self._model.check_holds(places.values(), [*ROTARY_TENSORS, *unread, SCORE_TENSOR])
        checkpoint: Checkpoint = GgufCheckpoint.of(folder, self._model, {stored[k]: p for k, p in places.items()}, ())
        for key in (key for key, place in places.items() if place.shape != skeleton.shapes[key]):
            checkpoint = _with_float_rows(checkpoint, stored[key], weights, key, skeleton.shapes[key])
        packed: dict[str, tuple[Layer, Format]] = {
            stored[key]: (layer, replace(BF16, name=self._model.kind(places[key])))  # only its name counts
            for layer in skeleton.layers.values()
            if (key := layer.weight_key) in places and places[key].is_matrix
        }
        held = replace(skeleton, stored=stored).holding(checkpoint.specs)
        self.written = Written(checkpoint, Gguf(mix=self._mix_name(), is_decoded=True), held, packed)

    def _as_cut(self, place: TensorMapping) -> TensorMapping:
        """A converter may drop the rows of a table that no token has."""
        found = self._model.tensors.get(place.names[0])
        is_cut = found and place.role in ("token_embd", "output") and 0.9 < found.shape[0] / place.shape[0] < 1
        return replace(place, shape=(found.shape[0], *place.shape[1:])) if found and is_cut else place

    def _is_never_read(self, name: str) -> bool:
        """Layers past the last one predict further tokens, for speculation."""
        parts = name.split(".")
        is_numbered = parts[0] == "blk" and parts[1:] and parts[1].isdecimal()
        return bool(is_numbered and int(parts[1]) >= self._translation.family.config.num_hidden_layers) and any(
            key.endswith("nextn_predict_layers") for key in self._model.fields
        )

    def _mix_name(self) -> str:
        names = {kind.value: kind.name.partition("_")[2] for kind in gguf.LlamaFileType}
        return names.get(self._model.value("general.file_type")) or "of no stated type"


def _with_float_rows(
    checkpoint: Checkpoint, name: str, weights: Weights, key: str, shape: tuple[int, ...]
) -> Checkpoint:
    def whole() -> torch.Tensor:
        held = checkpoint.read(name).float()
        return torch.cat([held, weights(key)[len(held) :].float()])

    return derive(checkpoint, {name: Derivation((name,), Spec(torch.float32, shape), whole)})
