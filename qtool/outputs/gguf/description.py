"""All that a job's GGUF files hold, by qtool's description of the family or by a template."""

from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from qtool.model.structure.outline import held_keys
from qtool.model.structure.skeleton import Skeleton
from qtool.model.text_interface import generation_settings
from qtool.outputs.gguf.extras import Extra
from qtool.outputs.gguf.families.family import Settings
from qtool.outputs.gguf.files import Contents
from qtool.outputs.gguf.metadata import add_settings, file_metadata
from qtool.outputs.gguf.mtp import draft_tensors
from qtool.outputs.gguf.projectors.catalog import PROJECTORS
from qtool.outputs.gguf.projectors.projector import Projector
from qtool.outputs.gguf.purpose import SCORE_TENSOR, Purpose, purpose_of
from qtool.outputs.gguf.rotary import longrope_switch, with_long_factors_only
from qtool.outputs.gguf.template.described import matching_of, template_metadata, translation_of, unmatched_tensors
from qtool.outputs.gguf.tensor_mapping import TensorMapping
from qtool.outputs.gguf.translation import Translation, check_no_setting_is_lost, translated
from qtool.outputs.request import Request
from qtool.storage.checkpoint import Checkpoint

PROJECTOR_FILE = "mmproj-model-F16.gguf"


@dataclass(frozen=True)
class Description:
    contents: Contents
    """Of the language model's files, with the places and the types of its `extras`."""
    purpose: Purpose
    extras: dict[str, Extra]
    """Of all the files."""
    unplaced: tuple[str, ...] = ()
    """The stored names of the model's tensors that go beside a template's GGUF, for qtool to read it back."""
    is_from_a_template: bool = False
    sees: bool = False
    projector: Contents | None = None
    """Of a set's files, only the first one's description has it."""
    config_changes: dict[str, Any] = field(default_factory=dict)
    """What makes transformers' code compute as llama.cpp does, so that the grade is that of the file as it runs."""
    generation: dict[str, Any] = field(default_factory=dict)
    """The source's sampling defaults."""


def translation_for(request: Request[Skeleton]) -> Translation:
    if request.template:
        return translation_of(matching_of(request, request.template))
    return _translated_once(request.outline.model, tuple(held_keys(request.outline.stored)), request.source.folder)


_translated_once = lru_cache(maxsize=1)(translated)
"""A budget plans one model several times."""


def frozen_keys(request: Request[Skeleton]) -> frozenset[str]:
    matching = matching_of(request, request.template) if request.template else None
    return frozenset([*matching.unplaced, *matching.uncertain] if matching else ())


def described(
    request: Request[Skeleton], translation: Translation, mix: str, types: dict[str, str]
) -> tuple[Description, list[str]]:
    """With notes. `types` has those of the quantized tensors, by their stored names."""
    projector, seeing_notes = _projector(request)
    if request.template:
        found, notes = _by_a_template(request, translation, mix)
    else:
        found, notes = _by_its_family(request, translation, mix, projector.text_settings() if projector else {})
    places = {request.outline.stored[key]: place for key, place in translation.places.items()}
    contents = found.contents._replace(
        places=places | {name: extra.place for name, extra in found.extras.items()},
        types=types | {name: extra.kind for name, extra in found.extras.items() if extra.is_rounded},
    )
    generation = generation_settings(request.source.folder)
    found = replace(found, contents=contents, sees=projector is not None, generation=generation)
    found, rotary_notes = _with_longrope(found, request, translation.family.architecture)
    if projector and request.is_first:
        tower = {f"tower {extra.place.names[0]}": extra for extra in projector.tensors()}
        own = Contents(projector.metadata(), {}, {name: extra.place for name, extra in tower.items()}, {})
        found = replace(found, extras=found.extras | tower, projector=own)
    return found, [*notes, *rotary_notes, *seeing_notes]


def _with_longrope(found: Description, request: Request[Skeleton], architecture: str) -> tuple[Description, list[str]]:
    """llama.cpp chooses LongRoPE's factors by its context, and transformers by the length of the text."""
    config = request.outline.model.config.get_text_config()
    if (switch := longrope_switch(config)) is None:
        return found, []
    cause = f"With a context over {switch} tokens, llama.cpp takes the long rotary factors for short texts too."
    if (request.context or 0) <= switch:
        return found, [f"{cause} The file and its grade are for up to {switch}; give --context for more."]
    key = f"{architecture}.context_length"
    del found.contents.metadata.kv_data[0][key]
    add_settings(found.contents.metadata, {key: request.context})
    return replace(found, config_changes=with_long_factors_only(config)), [f"{cause} The grade counts that in."]


def _by_its_family(
    request: Request[Skeleton], translation: Translation, mix: str, further: Settings
) -> tuple[Description, list[str]]:
    family = translation.family
    skeleton = request.outline
    check_no_setting_is_lost(family)
    purpose = purpose_of(request, family)
    extras = draft_tensors(family, request.checkpoint, mix)
    if drafts := len({extra.place.block for extra in extras.values()}):
        further |= {"nextn_predict_layers": drafts, "block_count": family.config.num_hidden_layers + drafts}
    metadata, notes = file_metadata(request, translation, purpose, mix, further)
    if drafts:
        notes.append("The layer that predicts further tokens is kept, rounded to nearest, and not graded.")
    if tokens := purpose.compared_tokens:
        head = skeleton.stored[f"{skeleton.name_of(skeleton.model.get_output_embeddings())}.weight"]
        place = TensorMapping.whole(SCORE_TENSOR, (2, family.config.hidden_size))
        extras[SCORE_TENSOR] = Extra(place, partial(_compared_rows, head, tokens))
    contents = Contents(metadata, translation.added_tensors, {}, {})
    return Description(contents, purpose, extras, config_changes=family.config_changes()), notes


def _compared_rows(head: str, tokens: tuple[int, int | None], source: Checkpoint) -> Tensor:
    zeros = torch.zeros(source.specs[head].shape[1])
    return torch.stack([zeros if token is None else source.read(head, token).float() for token in tokens])


def _by_a_template(request: Request[Skeleton], translation: Translation, mix: str) -> tuple[Description, list[str]]:
    assert request.template
    matching = matching_of(request, request.template)
    metadata, copied = template_metadata(matching, request, mix)
    extras, notes = unmatched_tensors(matching, mix)
    pooling = translation.family.settings().get("pooling_type")
    purpose = Purpose({"pooling_type": pooling} if pooling else {})
    contents = Contents(metadata, {}, {}, {}, copied, list(matching.template.tensors))
    unplaced = tuple(request.outline.stored[key] for key in matching.unplaced)
    own = matching.settings.description
    changes = own.family.config_changes() if own else {}
    description = Description(contents, purpose, extras, unplaced, is_from_a_template=True, config_changes=changes)
    return description, [*notes, *(own.family.cautions() if own else ())]


def _projector(request: Request[Skeleton]) -> tuple[Projector | None, list[str]]:
    skeleton = request.outline
    alone = "The file holds the language model alone, and cannot see images"
    if not skeleton.towers:
        return None, []
    kind = skeleton.model.config.model_type
    if kind not in PROJECTORS or not skeleton.sees_images or skeleton.is_remote:
        return None, [f"{alone}: its towers are left out. llama.cpp's converter may write them, with --mmproj."]
    projector = PROJECTORS[kind](skeleton, request.source.folder)
    if fault := next((what for what, found in projector.faults().items() if found), None):
        return None, [f"{alone}: its vision tower has {fault}, and llama.cpp's does not."]
    notes = [f"{PROJECTOR_FILE} has the vision tower, in fp16, and counts in the size of the first model."]
    notes = notes if request.is_in_a_set else [f"{PROJECTOR_FILE} has the vision tower, in fp16."]
    return projector, notes + ["The tower for sound is left out."] * (len(skeleton.towers) > 1)
