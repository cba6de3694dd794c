"""The plan of a GGUF file: what a job makes of its types and its metadata, and what is refused."""

from collections.abc import Iterable
from pathlib import PurePath
from typing import TYPE_CHECKING

import gguf

from qtool.common.errors import InputError, abridged
from qtool.model.layers import Layer
from qtool.model.tokenizer import CannotFeed, load_tokenizer
from qtool.numeric.blocks import BLOCK_FORMATS, SUPERBLOCK
from qtool.numeric.format import Format
from qtool.outputs.gguf.architecture import add_settings, family, tensor_names
from qtool.outputs.gguf.mix import tensor_type
from qtool.outputs.gguf.vocabulary import add_vocabulary
from qtool.outputs.request import Request
from qtool.storage.checkpoint import read_json

if TYPE_CHECKING:
    from qtool.model.skeleton import Skeleton


def check_request(request: Request) -> None:
    family(request.outline.skeleton.model)
    wanted = request.main_format
    if wanted.name not in ("int4", "int8") or "linear" not in request.kinds:
        raise InputError(f"GGUF has no {wanted.name}. Use --method awq, gptq, best, int4 or int8, with --gguf-type.")
    if request.has_rules or wanted.group_size != 32:
        raise InputError("GGUF's types fix their groups and their mix. Drop the group size, granularity or rules.")


def names_in_the_file(skeleton: "Skeleton") -> dict[str, str]:
    """llama.cpp's name for each of the model's parameters. Of tied ones the first counts, which is the embedding."""
    first_keys = {name: key for key, name in reversed(skeleton.stored.items()) if key in skeleton.shapes}
    return tensor_names(skeleton.model, reversed(first_keys.values()))


def main_type(request: Request, layers: Iterable[Layer]) -> tuple[str, list[str]]:
    """With notes on the choice."""
    if request.variant or request.main_format.name == "int8":
        return request.variant or "Q8_0", []
    if odd := abridged(map(str, sorted({layer.columns for layer in layers if layer.columns % SUPERBLOCK}))):
        return "Q4_0", [f"The type is Q4_0, since Q4_K's {SUPERBLOCK} does not divide a width of {odd}."]
    return "Q4_K", []


def mixed_formats(request: Request, main: str, layers: Iterable[Layer]) -> dict[str, Format]:
    skeleton, formats = request.outline.skeleton, {}
    own_names = names_in_the_file(skeleton)
    output = skeleton.stored[f"{skeleton.name_of(skeleton.model.get_output_embeddings())}.weight"]
    for layer in layers:
        kind = tensor_type(
            main,
            own_names[layer.weight_key],
            layer.columns,
            skeleton.model.config.num_hidden_layers,
            is_output=skeleton.stored[layer.weight_key] == output,
            calibrated=request.calibrates,
        )
        width = BLOCK_FORMATS[kind].block_width
        if layer.columns % width:
            way = "--gguf-type Q4_0" if main == "Q4_K" and layer.columns % 32 == 0 else "--format auto"
            raise InputError(
                f"{kind} needs a multiple of {width} inputs, not {layer.columns} ({layer.name}). Use {way}."
            )
        formats[layer.name] = BLOCK_FORMATS[kind]
    return dict(formats)


def file_metadata(request: Request, main: str) -> tuple[gguf.GGUFWriter, list[str]]:
    """With cautions."""
    source, skeleton = request.source, request.outline.skeleton
    metadata = gguf.GGUFWriter(None, family(skeleton.model))
    config, file = skeleton.model.config, source.folder / "tokenizer.json"
    metadata.add_type(gguf.GGUFType.MODEL)
    metadata.add_name(PurePath(source.name).name.encode(errors="replace").decode())
    metadata.add_file_type(gguf.LlamaFileType["MOSTLY_Q4_K_M" if main == "Q4_K" else f"MOSTLY_{main}"])
    metadata.add_quantization_version(gguf.GGML_QUANT_VERSION)
    try:
        tokenizer = load_tokenizer(source.folder, config, trusted=skeleton.trusted)
    except CannotFeed as error:
        raise InputError(f"A GGUF file holds the tokenizer, and {source.name} has none that loads. Add it.") from error
    stored = read_json(file) if file.exists() else None
    return metadata, add_settings(metadata, config) + add_vocabulary(metadata, tokenizer, stored, skeleton.vocabulary)
