"""GGUF files, beside a config that says which of the source's tensors they hold."""

import math
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from qtool.common.errors import InputError
from qtool.model.layers import Layer
from qtool.model.structure.architecture import read_model
from qtool.model.structure.names import Names
from qtool.model.structure.outline import held_keys
from qtool.model.structure.skeleton import Skeleton
from qtool.model.structure.unstacking import unstack_experts
from qtool.numeric.format import Format, Quantized
from qtool.outputs.codec import Parts
from qtool.outputs.gguf import types
from qtool.outputs.gguf.block_bytes import matrix_spec, pack_blocks, unpack_blocks
from qtool.outputs.gguf.files import SPLIT_BYTES, Contents, gguf_files
from qtool.outputs.gguf.finding import find_model
from qtool.outputs.gguf.metadata import conventional_stem, file_metadata
from qtool.outputs.gguf.place import Place
from qtool.outputs.gguf.purpose import SCORE_TENSOR, Purpose, purpose_of
from qtool.outputs.gguf.reading import GgufCheckpoint, decoded
from qtool.outputs.gguf.translation import Translation, check_no_setting_is_lost, translated
from qtool.outputs.layout import Layout, by_format
from qtool.outputs.loader import OPENS, Loader
from qtool.outputs.loader_rules import OWN_LOADING, PACKED, WIDENED
from qtool.outputs.request import Request, Scope
from qtool.storage.checkpoint import Checkpoint, Header, Spec
from qtool.storage.derived import Derivation
from qtool.storage.shards import Shard

LAYOUT_VERSION = 2
_TYPES_IN_TRANSFORMERS = {"Q4_0", "Q4_1", "Q8_0", "Q4_K", "Q5_0", "Q5_1", "Q5_K", "Q6_K", "Q2_K", "Q3_K"}


@dataclass(frozen=True)
class Gguf(Layout[Skeleton]):
    mix: str | None = None
    translation: Translation | None = None
    stem: str = "model"
    """The file's name, less any split's numbers and its suffix."""
    contents: Contents | None = None
    """Only for writing."""
    purpose: Purpose = field(default_factory=Purpose)
    """Only for writing, too."""
    is_one_file: bool = True
    is_decoded: bool = False
    """Whether its checkpoint gives even the quantized tensors as floats."""

    name = "gguf"
    codes_part = "weight"
    loader_package = "gguf"
    in_memory: ClassVar = {"llama.cpp": PACKED, "transformers": WIDENED}
    loading_code = OWN_LOADING
    library_name = "gguf"
    weight_suffix = ".gguf"
    hides_scales = True
    leaves_out_parts = True
    budget_tables = ("head", "embedding")
    budgets_experts = True

    @classmethod
    def scope(cls, request: Request[Skeleton]) -> Scope:
        types.check_request(request)
        skeleton, places, barred = request.outline, _translation(request).places, {}
        held = held_keys(skeleton.stored)
        for name, layer in skeleton.layers.items():
            if layer.weight_key not in places:
                barred[name] = "llama.cpp has no use for it" if layer.weight_key in held else "tied to the embedding"
            elif not places[layer.weight_key].is_matrix:
                barred[name] = "llama.cpp takes it only as floats"
        return Scope(["linear", "embedding", "head"], barred)

    @classmethod
    def planned(
        cls, request: Request[Skeleton], formats: Mapping[str, Format]
    ) -> tuple[Layout, dict[str, Format], list[str]]:
        skeleton, translation = request.outline, _translation(request)
        mix, chosen, notes = types.chosen_types(request, translation, formats)
        check_no_setting_is_lost(translation.family)
        purpose = purpose_of(request, translation.family)
        metadata, cautions = file_metadata(request, translation, purpose, mix)
        places = {skeleton.stored[key]: place for key, place in translation.places.items()}
        if purpose.compared_tokens:
            shape = (2, translation.family.config.hidden_size)
            places[SCORE_TENSOR] = Place(None, SCORE_TENSOR.removesuffix(".weight"), ".weight", shape)
        kinds = {skeleton.stored[skeleton.layers[name].weight_key]: format.name for name, format in chosen.items()}
        stem = conventional_stem(request, translation, mix) if request.is_in_a_set else "model"
        contents = Contents(metadata, translation.added_tensors, places, kinds)
        if skeleton.towers:
            cautions.append("The file holds the language model alone: the towers for images are left out.")
        is_one_file = not request.may_split and request.source.weight_bytes < SPLIT_BYTES
        layout = cls(
            mix=mix, translation=translation, stem=stem, contents=contents, purpose=purpose, is_one_file=is_one_file
        )
        return layout, chosen, [*notes, *cautions]

    @classmethod
    def opened(cls, folder: Path, config: Mapping[str, Any]) -> tuple[Layout, Checkpoint]:
        if config["version"] > LAYOUT_VERSION:
            raise InputError(f"The folder has version {config['version']} of qtool's GGUF config. Upgrade qtool.")
        model, files = read_model(folder, trusted=False), find_model(folder, config)
        stored = Names(model, unstack_experts(model)).stored(config["tensors"])
        translation = translated(model, stored, folder)
        files.check_holds(translation.places.values(), [*translation.added_tensors, SCORE_TENSOR])
        stated = {f"{layer}.weight": kind for kind, layers in config["types"].items() for layer in layers}
        if any(files.kind(translation.places[key]) != kind for key, kind in stated.items()):
            raise InputError(f"{files.paths[0]} and its config disagree about the tensors' types.")
        places = {stored[key]: place for key, place in translation.places.items()}
        layout = cls(mix=config.get("variant"), translation=translation, is_one_file=len(files.paths) == 1)
        return layout, GgufCheckpoint.of(folder, files, places, {stored[key] for key in stated})

    @property
    def variant(self) -> str | None:
        return self.mix

    def budget_types(self, width: int) -> list[str]:
        return types.budget_types(width)

    def stored(self, format: Format) -> Format:
        return format

    def objection(self, layer: Layer, format: Format) -> str | None:
        """None, since `planned` chooses the types itself."""
        return None

    def loaded_bytes(self, outline: Skeleton, file_bytes: int) -> int:
        """transformers dequantizes it as it loads."""
        return 4 * sum(map(math.prod, outline.shapes.values()))

    def loader_options(self, outline: Skeleton, checkpoint: Checkpoint) -> dict[str, Any]:
        """Without the config, transformers would guess the width of a head."""
        return {"gguf_file": checkpoint.weight_files[0], "config": outline.model.config}

    def float_specs(self, name: str, spec: Spec) -> Header:
        """llama.cpp refuses a tensor that it has no use for."""
        assert self.contents
        if (place := self.contents.places.get(name)) is None:
            return {}
        return {name: spec if place.is_matrix else Spec(torch.float32, spec.shape)}

    def further_tensors(self, outline: Skeleton, checkpoint: Checkpoint) -> dict[str, Derivation]:
        """A reranker's score needs two rows of the head."""
        if not (tokens := self.purpose.compared_tokens):
            return {}
        assert self.contents
        head = outline.stored[f"{outline.name_of(outline.model.get_output_embeddings())}.weight"]
        spec = Spec(torch.float32, self.contents.places[SCORE_TENSOR].shape)

        def rows() -> Tensor:
            zeros = torch.zeros(spec.shape[1])
            return torch.stack([zeros if token is None else checkpoint.read(head, token).float() for token in tokens])

        return {SCORE_TENSOR: Derivation((head,), spec, rows)}

    def config_additions(self, formats: Mapping[str, Format], outline: Skeleton) -> dict[str, Any]:
        assert self.translation
        return self.translation.family.config_changes()

    def runs_on(self, outline: Skeleton, formats: Mapping[str, Format]) -> dict[str, Loader]:
        assert self.translation
        is_text_model = outline.model.config.get_text_config() is outline.model.config
        has_known_types = all(format.name in _TYPES_IN_TRANSFORMERS for format in formats.values())
        opens = self.translation.family.opens_in_transformers() and is_text_model and has_known_types
        opens = opens and self.is_one_file and not self.purpose.settings
        return {"llama.cpp": OPENS} | ({"transformers": OPENS} if opens else {}) | {"qtool": OPENS}

    def commands(self, folder: str, files: list[str]) -> dict[str, str]:
        path = shlex.quote(f"{folder}/{files[0]}")
        if self.purpose.compared_tokens:
            return {"llama.cpp": f"llama-server -m {path} --reranking"}
        if self.purpose.pools:
            return {"llama.cpp": f'llama-embedding -m {path} -p "Some text"'}
        modelfile = shlex.quote(f"FROM {folder}/{files[0]}")
        in_ollama = {"ollama": f"echo {modelfile} > Modelfile && ollama create my-model && ollama run my-model"}
        return {"llama.cpp": f"llama-cli -m {path}"} | (in_ollama if len(files) == 1 else {})

    def specs(self, layer: Layer, format: Format) -> Header:
        return {"weight": matrix_spec(format.name, layer.rows, layer.columns)}

    def files(self, specs: Header, limit: int | None) -> list[Shard]:
        assert self.contents
        return gguf_files(self.stem, self.contents, specs, limit)

    def index(self, specs: Header, limit: int | None) -> None:
        """Splits find each other by their names."""

    def pack(self, quantized: Quantized) -> dict[str, Tensor]:
        return {"weight": pack_blocks(quantized)}

    def unpack(self, layer: Layer, format: Format, parts: Parts) -> Quantized:
        return unpack_blocks(parts("weight"), format)

    @property
    def can_stay_packed(self) -> bool:
        return not self.is_decoded

    def decoded(self, layer: Layer, format: Format, parts: Parts) -> Tensor:
        if self.is_decoded:
            return parts("weight").float()
        assert self.translation
        values = decoded(format.name, parts("weight").view(torch.uint8)).float()
        order = self.translation.places[layer.weight_key].column_order
        return values if order is None else values[:, order.argsort()]

    def describe(self, formats: Mapping[str, Format], outline: Skeleton) -> dict[str, Any]:
        assert self.contents
        kinds: dict[str, list[str]] = {}
        for format, layers in by_format(formats).items():
            kinds.setdefault(format.name, []).extend(layers)
        names = {name: place.names[0] for name, place in self.contents.places.items() if name != SCORE_TENSOR}
        return {"version": LAYOUT_VERSION, "variant": self.mix, "stem": self.stem, "types": kinds, "tensors": names}

    def described_format(self, config: Mapping[str, Any], layer: Layer, parts: Parts) -> Format | None:
        assert self.translation
        kind = next((kind for kind, layers in config["types"].items() if layer.name in layers), None)
        return types.format_at(self.translation.places[layer.weight_key], kind) if kind else None


def _translation(request: Request[Skeleton]) -> Translation:
    skeleton = request.outline
    return translated(skeleton.model, held_keys(skeleton.stored), request.source.folder)
