"""GGUF files, beside a config that says which of the source's tensors they hold."""

import math
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from gguf import PoolingType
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
from qtool.outputs.gguf import ollama, types
from qtool.outputs.gguf.block_bytes import matrix_spec, pack_blocks, unpack_blocks
from qtool.outputs.gguf.description import PROJECTOR_FILE, Description, described, frozen_keys, translation_for
from qtool.outputs.gguf.files import SPLIT_BYTES, gguf_files
from qtool.outputs.gguf.finding import find_model, find_other_files
from qtool.outputs.gguf.metadata import conventional_stem
from qtool.outputs.gguf.purpose import SCORE_TENSOR
from qtool.outputs.gguf.reading import GgufCheckpoint, TemplateFamily, decoded
from qtool.outputs.gguf.template.record import recorded, restored
from qtool.outputs.gguf.translation import Translation, translated
from qtool.outputs.layout import Layout, by_format
from qtool.outputs.loader import OPENS, Loader
from qtool.outputs.loader_rules import OWN_LOADING, PACKED, WIDENED
from qtool.outputs.request import Request, Scope
from qtool.outputs.runners import LlamaCpp, Runner
from qtool.storage.checkpoint import Checkpoint, Header, Spec
from qtool.storage.derived import Derivation
from qtool.storage.shards import Shard, lay_out
from qtool.storage.side_files import MODELFILE

LAYOUT_VERSION = 3
_WITH_WINDOWS = {
    "afmoe", "cohere2", "exaone-moe", "exaone4", "gemma2", "gemma3", "gemma3n", "gemma4", "gpt-oss", "lfm2", "llama4",
    "mimo2", "olmo2", "plamo3", "smallthinker", "step35",
}  # fmt: skip
"""The architectures whose cache llama.cpp cuts at a sliding window."""
_TYPES_IN_TRANSFORMERS = {"Q4_0", "Q4_1", "Q8_0", "Q4_K", "Q5_0", "Q5_1", "Q5_K", "Q6_K", "Q2_K", "Q3_K"}


@dataclass(frozen=True)
class Gguf(Layout[Skeleton]):
    mix: str | None = None
    translation: Translation | None = None
    stem: str = "model"
    """The file's name, less any split's numbers and its suffix."""
    description: Description | None = None
    """Only for writing."""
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
    shared_files = (PROJECTOR_FILE,)
    hides_scales = True
    budget_tables = ("head", "embedding")
    budgets_experts = True

    @classmethod
    def scope(cls, request: Request[Skeleton]) -> Scope:
        types.check_request(request)
        skeleton = request.outline
        places = translation_for(request).places
        frozen = frozen_keys(request)
        held = set(held_keys(skeleton.stored))
        barred = {}
        holders = dict[tuple[str, ...], dict[str, None]]()
        for name, layer in skeleton.layers.items():
            if (place := places.get(layer.weight_key)) and place.is_matrix:
                holders.setdefault(place.names, {})[name.rpartition(".")[2]] = None
            elif place:
                barred[name] = "llama.cpp takes it only as floats"
            elif layer.weight_key in frozen:
                barred[name] = "the template has it in another form"
            else:
                barred[name] = "no part of the language model" if layer.weight_key in held else "tied to the embedding"
        fused = list(dict.fromkeys(tuple(leaves) for leaves in holders.values() if len(leaves) > 1))
        return Scope(["linear", "embedding", "head"], barred, fused, frozen=frozen)

    @classmethod
    def planned(
        cls, request: Request[Skeleton], formats: Mapping[str, Format]
    ) -> tuple[Layout, dict[str, Format], list[str]]:
        skeleton = request.outline
        translation = translation_for(request)
        mix, chosen, notes = types.chosen_types(request, translation, formats)
        kinds = {skeleton.stored[skeleton.layers[name].weight_key]: format.name for name, format in chosen.items()}
        description, cautions = described(request, translation, mix, kinds)
        layout = cls(
            mix=mix,
            translation=translation,
            stem=conventional_stem(request, translation, mix) if request.is_in_a_set else "model",
            description=description,
            is_one_file=not request.may_split and request.source.weight_bytes < SPLIT_BYTES,
        )
        return layout, chosen, [*notes, *cautions]

    @classmethod
    def opened(cls, folder: Path, config: Mapping[str, Any]) -> tuple[Layout, Checkpoint]:
        if config["version"] > LAYOUT_VERSION:
            raise InputError(f"The folder has version {config['version']} of qtool's GGUF config. Upgrade qtool.")
        files = find_model(folder, config)
        if "template" in config:
            by_key, stored = restored(config["template"])
            translation = Translation(TemplateFamily(files), by_key, {})
        else:
            model = read_model(folder, trusted=False)
            stored = Names(model, unstack_experts(model)).stored(config["tensors"])
            translation = translated(model, stored, folder)
        others = [*translation.added_tensors, SCORE_TENSOR, *config.get("other_tensors", ())]
        files.check_holds(translation.places.values(), others)
        stated = {f"{layer}.weight": kind for kind, layers in config["types"].items() for layer in layers}
        if any(files.kind(translation.places[key]) != kind for key, kind in stated.items()):
            raise InputError(f"{files.paths[0]} and its config disagree about the tensors' types.")
        places = {stored[key]: place for key, place in translation.places.items()}
        layout = cls(mix=config.get("variant"), translation=translation, is_one_file=len(files.paths) == 1)
        packed = {stored[key] for key in stated}
        return layout, GgufCheckpoint.of(folder, files, places, packed, find_other_files(folder, config))

    @property
    def leaves_out_parts(self) -> bool:
        return True

    @property
    def keeps_images(self) -> bool:
        return bool(self.description and self.description.sees)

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
        assert self.description
        if (place := self.description.contents.places.get(name)) is None:
            return {name: spec} if name in self.description.unplaced else {}
        return {name: Spec(place.float_dtype or (spec.dtype if place.is_matrix else torch.float32), spec.shape)}

    def further_tensors(self, outline: Skeleton, checkpoint: Checkpoint) -> dict[str, Derivation]:
        assert self.description
        return {name: extra.derivation(checkpoint) for name, extra in self.description.extras.items()}

    def config_additions(self, formats: Mapping[str, Format], outline: Skeleton) -> dict[str, Any]:
        assert self.description
        return self.description.config_changes

    def runs_on(self, outline: Skeleton, formats: Mapping[str, Format]) -> dict[str, Loader]:
        assert self.translation
        is_text_model = outline.model.config.get_text_config() is outline.model.config
        has_known_types = all(format.name in _TYPES_IN_TRANSFORMERS for format in formats.values())
        opens = self.translation.family.opens_in_transformers() and is_text_model and has_known_types
        opens = opens and self.is_one_file and not (self.description and self.description.purpose.settings)
        return {"llama.cpp": OPENS} | ({"transformers": OPENS} if opens else {}) | {"qtool": OPENS}

    def runner(self, outline: Skeleton, formats: Mapping[str, Format], dtype: torch.dtype) -> Runner:
        assert self.translation and self.description
        family = self.translation.family
        stated = self.description.contents.metadata.kv_data[0].get(f"{family.architecture}.context_length")
        context = stated.value if stated else None
        keeps_latents = "attention.key_length_mla" in family.settings()
        return LlamaCpp(family.architecture in _WITH_WINDOWS, keeps_latents, longest_context=context)

    def commands(self, folder: str, files: list[str]) -> dict[str, str]:
        assert self.description
        path = shlex.quote(f"{folder}/{files[0]}")
        purpose = self.description.purpose
        if purpose.compared_tokens or purpose.settings.get("pooling_type") == PoolingType.RANK:
            return {"llama.cpp": f"llama-server -m {path} --reranking"}
        if purpose.pools:
            return {"llama.cpp": f'llama-embedding -m {path} -p "Some text"'}
        tower = f" --mmproj {shlex.quote(f'{folder}/{PROJECTOR_FILE}')}" if self.description.sees else ""
        create = f"ollama create my-model -f {shlex.quote(f'{folder}/{self._modelfile}')}"
        needs = f"# needs Ollama {ollama.LEAST_VERSION} or later"
        return {"llama.cpp": f"llama-cli -m {path}{tower}", "ollama": f"{create} && ollama run my-model  {needs}"}

    def loader_files(self, files: list[str], context: int | None) -> dict[str, str]:
        assert self.description
        if context is None or "ollama" not in self.commands(".", files):
            return {}
        weights = [file for file in files if file.endswith(self.weight_suffix) and file != PROJECTOR_FILE]
        weights += [PROJECTOR_FILE] if self.description.sees else []
        return {self._modelfile: ollama.modelfile(weights, context, self.description.generation)}

    @property
    def _modelfile(self) -> str:
        return MODELFILE if self.stem == "model" else f"{MODELFILE}.{self.mix}"

    def specs(self, layer: Layer, format: Format) -> Header:
        return {"weight": matrix_spec(format.name, layer.rows, layer.columns)}

    def files(self, specs: Header, limit: int | None) -> list[Shard]:
        assert self.description
        contents = self.description.contents
        projector = self.description.projector
        shards = gguf_files(self.stem, contents, {n: spec for n, spec in specs.items() if n in contents.places}, limit)
        if unplaced := {name: specs[name] for name in self.description.unplaced}:
            shards.append(replace(lay_out(unplaced, math.inf)[0], file=self._unplaced_file))
        if projector:
            own = {name: specs[name] for name in projector.places}
            shards += gguf_files(PROJECTOR_FILE.removesuffix(".gguf"), projector, own, math.inf)
        return shards

    @property
    def _unplaced_file(self) -> str:
        return f"{self.stem}-for-qtool.safetensors"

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
        assert self.description and self.translation
        description = self.description
        places = self.translation.places
        kinds: dict[str, list[str]] = {}
        for format, layers in by_format(formats).items():
            kinds.setdefault(format.name, []).extend(layers)
        names = {outline.stored[key]: place.names[0] for key, place in places.items()}
        in_the_file = (extra for name, extra in description.extras.items() if name in description.contents.places)
        other_files = {self._unplaced_file: description.unplaced, PROJECTOR_FILE: description.projector}
        config = {
            "version": LAYOUT_VERSION,
            "variant": self.mix,
            "stem": self.stem,
            "types": kinds,
            "tensors": names,
            "other_tensors": list(dict.fromkeys(name for extra in in_the_file for name in extra.place.names)),
            "other_files": [file for file, contents in other_files.items() if contents],
        }
        return config | ({"template": recorded(places, outline.stored)} if description.is_from_a_template else {})

    def described_format(self, config: Mapping[str, Any], layer: Layer, parts: Parts) -> Format | None:
        assert self.translation
        kind = next((kind for kind, layers in config["types"].items() if layer.name in layers), None)
        return types.format_at(self.translation.places[layer.weight_key], kind) if kind else None
