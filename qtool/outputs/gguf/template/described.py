"""A template in the terms that a family's own description has: a translation, metadata, and further tensors."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import gguf
from torch import Tensor

from qtool.common.errors import InputError, abridged
from qtool.model.structure.outline import held_keys
from qtool.model.structure.skeleton import Skeleton
from qtool.model.tokenizer import CannotFeed
from qtool.outputs.gguf.extras import Extra, draft_kind
from qtool.outputs.gguf.header import HeaderWriter, value_of
from qtool.outputs.gguf.metadata import add_general_entries, add_settings
from qtool.outputs.gguf.reading import GgufModel, TemplateFamily
from qtool.outputs.gguf.template.matching import Matching, match_template, open_template
from qtool.outputs.gguf.tensor_mapping import TensorMapping
from qtool.outputs.gguf.translation import Translation
from qtool.outputs.request import Request
from qtool.storage.checkpoint import Checkpoint
from qtool.storage.local_paths import mentions_a_local_path

_PUBLIC_GENERAL_KEYS = re.compile(r"general\.(license(\.\w+)?|languages)")
"""The converter makes most other `general` keys from the name of a local folder."""
_SIZE_LABEL = re.compile(r"(\d+x)?[\d.]+[KMBT](-A[\d.]+[KMBT])?")
_latest: dict[object, Matching] = {}
"""Matching reads every weight, and a job plans several times."""


def matching_of(request: Request[Skeleton], path: Path) -> Matching:
    skeleton = request.outline
    source = request.source
    template = open_template(path)
    stamps = [(str(each.resolve()), each.stat().st_mtime_ns, each.stat().st_size) for each in template.paths]
    job = repr([stamps, str(source.folder), source.identity, held_keys(skeleton.stored)])
    if job not in _latest:
        source.fetch_weights()
        _latest.clear()
        try:
            _latest[job] = match_template(template, skeleton, request.checkpoint)
        except CannotFeed as error:
            cause = f"The template's vocabulary is checked against the tokenizer of {source.name}, and none loads."
            raise InputError(f"{cause} Add its files.") from error
    return _latest[job]


def translation_of(matching: Matching) -> Translation:
    return Translation(TemplateFamily(matching.template), matching.places, {})


def template_metadata(matching: Matching, request: Request[Skeleton], mix: str) -> tuple[gguf.GGUFWriter, list[bytes]]:
    """Returns the entries that are written from the source, and the template's others as they lie in its file."""
    template = matching.template
    tokenizer = matching.tokenizer
    writer = HeaderWriter(None, template.architecture)
    add_general_entries(writer, request, tokenizer.tokenizer, mix)
    add_settings(writer, {f"{template.architecture}.{key}": value for key, value in matching.settings.added.items()})
    writer.kv_data[0] |= tokenizer.own_vocabulary | tokenizer.own_special_tokens()
    others = (key for key in template.fields if key not in writer.kv_data[0] and not tokenizer.is_replaced(key))
    kept = (template.fields[key] for key in others if _is_kept(template.fields[key], template.architecture))
    return writer, [b"".join(part.tobytes() for part in field.parts) for field in kept]


def _is_kept(field: gguf.ReaderField, architecture: str) -> bool:
    """Whether an entry is about the model, and not about the template's file or the machine that made it."""
    if field.name == "general.size_label":
        return bool(_SIZE_LABEL.fullmatch(str(value_of(field))))
    if _PUBLIC_GENERAL_KEYS.fullmatch(field.name):
        return not mentions_a_local_path(str(value_of(field)))
    return field.name.startswith((f"{architecture}.", "tokenizer.", "xielu.", "diffusion."))


def unmatched_tensors(matching: Matching, mix: str) -> tuple[dict[str, Extra], list[str]]:
    """Returns the template's own tensors, and notes. MTP layers are rounded, and the others stay as they are."""
    template = matching.template
    extras = {}
    of_mtp_layers = []
    for name in matching.unmatched:
        stored = template.tensors[name]
        place = TensorMapping.whole(name, stored.shape)
        is_mtp = place.block is not None
        slices = [place]
        if is_mtp and place.role.endswith("_exps") and len(stored.shape) == 3:
            experts, *shape = stored.shape
            slices = [replace(place, shape=tuple(shape), expert=each, experts=experts) for each in range(experts)]
        for each in slices:
            kind = draft_kind(each, mix) if is_mtp and each.is_matrix else stored.kind
            extras[f"template {name} {each.expert}"] = Extra(each, partial(_read, template, each), kind)
        of_mtp_layers += [name] if is_mtp else []
    notes = {
        "These tensors of the template's MTP layers are rounded to nearest, and not graded": of_mtp_layers,
        "The config has no key to check these of the template's settings against": matching.settings.unchecked(),
    }
    listed = [f"{what}: {abridged(names, 12)}." for what, names in notes.items() if names]
    return extras, [*listed, *matching.tokenizer.cautions]


def _read(template: GgufModel, place: TensorMapping, source: Checkpoint) -> Tensor:
    return template.floats(place)
