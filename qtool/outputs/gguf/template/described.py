"""A template in the terms that a family's own description has: a translation, metadata, and further tensors."""

import math
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import gguf
from torch import Tensor

from qtool.common.errors import abridged
from qtool.model.structure.outline import held_keys
from qtool.model.structure.skeleton import Skeleton
from qtool.outputs.gguf.extras import Extra, draft_kind
from qtool.outputs.gguf.families.family import Family, Settings
from qtool.outputs.gguf.header import value_of
from qtool.outputs.gguf.metadata import file_type
from qtool.outputs.gguf.place import Place
from qtool.outputs.gguf.reading import GgufModel
from qtool.outputs.gguf.template.matching import Matching, match_template, open_template
from qtool.outputs.gguf.translation import Translation
from qtool.outputs.request import Request
from qtool.storage.checkpoint import Checkpoint
from qtool.storage.local_paths import mentions_a_local_path

_OF_THE_OLD_FILE = (
    *("GGUF.", "split.", "general.architecture", "general.file_type", "general.quantization_version"),
    "general.alignment",
)
_latest: dict[object, Matching] = {}
"""Matching reads every weight, and a job plans several times."""


@dataclass(frozen=True)
class TemplateFamily(Family):
    """Its `config` is the file."""

    config: GgufModel

    @property
    def architecture(self) -> str:
        return str(self.config.value("general.architecture"))

    @property
    def experts(self) -> int:
        return self.config.value(f"{self.architecture}.expert_count") or 0

    def settings(self) -> Settings:
        prefix = f"{self.architecture}."
        fields = self.config.fields.items()
        return {key.removeprefix(prefix): value_of(field) for key, field in fields if key.startswith(prefix)}


def matching_of(request: Request[Skeleton], path: Path) -> Matching:
    skeleton, source = request.outline, request.source
    template = open_template(path)
    stamps = [(str(each.resolve()), each.stat().st_mtime_ns, each.stat().st_size) for each in template.paths]
    job = repr([stamps, str(source.folder), source.identity, held_keys(skeleton.stored)])
    if job not in _latest:
        source.fetch_weights()
        _latest.clear()
        _latest[job] = match_template(template, skeleton, skeleton.weights_in(request.checkpoint))
    return _latest[job]


def translation_of(matching: Matching) -> Translation:
    return Translation(TemplateFamily(matching.template), matching.places, {})


def template_metadata(template: GgufModel, name: str | None, mix: str) -> tuple[gguf.GGUFWriter, list[bytes]]:
    """The entries that are written anew, and those that are copied byte for byte."""
    writer = gguf.GGUFWriter(None, str(template.value("general.architecture")))
    writer.add_file_type(file_type(mix))
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    if name:
        writer.add_name(name)
    copied = []
    for key, field in template.fields.items():
        is_private = key.startswith("general.") and mentions_a_local_path(str(value_of(field)))
        if not (key.startswith(_OF_THE_OLD_FILE) or key in writer.kv_data[0] or is_private):
            copied.append(b"".join(part.tobytes() for part in field.parts))
    return writer, copied


def unmatched_tensors(matching: Matching, mix: str) -> tuple[dict[str, Extra], list[str]]:
    """With notes. Draft layers are rounded. The rest stay as they are, so that the grade is that of the file."""
    template, extras = matching.template, {}
    blocks = [place.block for place in matching.places.values() if place.block is not None]
    drafts, kept = list[str](), list[str]()
    for name in matching.unmatched:
        stored = template.tensors[name]
        place = Place.whole(name, stored.shape)
        is_draft = place.block is not None and place.block > max(blocks, default=math.inf)
        slices = [place]
        if is_draft and place.role.endswith("_exps") and len(stored.shape) == 3:
            experts, *shape = stored.shape
            slices = [replace(place, shape=tuple(shape), expert=each, experts=experts) for each in range(experts)]
        for each in slices:
            kind = draft_kind(each, mix) if is_draft and each.is_matrix else stored.kind
            extras[f"template {name} {each.expert}"] = Extra(each, partial(_read, template, each), kind)
        (drafts if is_draft else kept).append(name)
    notes = {
        "These of the template's tensors predict further tokens, and are rounded from its own values": drafts,
        "These of the template's tensors hold none of the source's as it is, and are copied as floats": kept,
        "The template has these of the source's tensors in another form or not at all, so they are not changed": (
            matching.unplaced
        ),
    }
    return extras, [f"{what}: {abridged(names, 12)}." for what, names in notes.items() if names]


def _read(template: GgufModel, place: Place, source: Checkpoint) -> Tensor:
    return template.floats(place)
