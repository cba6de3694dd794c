"""Takes from a matched GGUF template the metadata and the extra tensors that the output file needs."""

import re
from dataclasses import replace
from functools import partial

import gguf
from torch import Tensor

from qtool.common.errors import abridged
from qtool.model.structure.skeleton import Skeleton
from qtool.outputs.gguf.extras import ExtraTensor, mtp_kind
from qtool.outputs.gguf.header import HeaderWriter, value_of
from qtool.outputs.gguf.metadata import add_general_entries, add_settings
from qtool.outputs.gguf.reading import GgufModel
from qtool.outputs.gguf.template.matching import Matching
from qtool.outputs.gguf.tensor_mapping import TensorMapping, unused_names
from qtool.outputs.request import Request
from qtool.storage.checkpoint import Checkpoint
from qtool.storage.local_paths import mentions_a_local_path

_PUBLIC_GENERAL_KEYS = re.compile(r"general\.(license(\.\w+)?|languages)")
"""The `general` keys that are safe to copy. The converter derives most others from a local folder's name."""
_SIZE_LABEL = re.compile(r"(\d+x)?[\d.]+[KMBT](-A[\d.]+[KMBT])?")


def template_metadata(matching: Matching, request: Request[Skeleton], mix: str) -> tuple[gguf.GGUFWriter, list[bytes]]:
    """Returns the metadata that is written from the source, and the raw bytes of the template's other entries."""
    template = matching.template
    tokenizer = matching.tokenizer
    writer = HeaderWriter(None, template.architecture)
    add_general_entries(writer, request, tokenizer.tokenizer, mix)
    add_settings(writer, matching.settings.added)
    writer.kv_data[0] |= tokenizer.own_vocabulary | tokenizer.own_special_tokens()
    others = (key for key in template.fields if key not in writer.kv_data[0] and not tokenizer.is_replaced(key))
    kept = (template.fields[key] for key in others if _is_kept(template.fields[key], template.architecture))
    return writer, [b"".join(part.tobytes() for part in field.parts) for field in kept]


def _is_kept(field: gguf.ReaderField, architecture: str) -> bool:
    """True if a metadata entry describes the model, not the template's file or the machine that made it."""
    if field.name == "general.size_label":
        return bool(_SIZE_LABEL.fullmatch(str(value_of(field))))
    if _PUBLIC_GENERAL_KEYS.fullmatch(field.name):
        return not mentions_a_local_path(str(value_of(field)))
    return field.name.startswith((f"{architecture}.", "tokenizer.", "xielu.", "diffusion."))


def unmatched_tensors(matching: Matching, mix: str) -> tuple[dict[str, ExtraTensor], list[str]]:
    """Returns the tensors that only the template has, and notes. MTP layers are quantized, and the rest copied."""
    template = matching.template
    extras = {}
    for name in unused_names(template.tensors, matching.translation.mappings.values()):
        stored = template.tensors[name]
        mapping = TensorMapping.whole(name, stored.shape)
        is_mtp = mapping.block is not None
        slices = [mapping]
        if is_mtp and mapping.role.endswith("_exps") and len(stored.shape) == 3:
            experts, *shape = stored.shape
            slices = [replace(mapping, shape=tuple(shape), expert=each, experts=experts) for each in range(experts)]
        for each in slices:
            kind = mtp_kind(each, mix) if is_mtp and each.is_matrix else stored.kind
            extras[f"template {name} {each.expert}"] = ExtraTensor(each, partial(_read, template, each), kind)
    in_mtp = dict.fromkeys(extra.mapping.names[0] for extra in extras.values() if extra.mapping.block is not None)
    notes = {
        "These tensors of the template's MTP layers are rounded to nearest, and not graded": in_mtp,
        "These template settings are unchecked, as config.json has no key for them": matching.settings.unchecked(),
    }
    listed = [f"{what}: {abridged(names, 12)}." for what, names in notes.items() if names]
    return extras, [*listed, *matching.tokenizer.cautions]


def _read(template: GgufModel, mapping: TensorMapping, source: Checkpoint) -> Tensor:
    return template.floats(mapping)
