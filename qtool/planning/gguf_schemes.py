"""The plan of a GGUF file: what the recipe and the flags make of its types, and what is refused."""

from pathlib import PurePath

import gguf

from qtool.errors import InputError, abridged
from qtool.inputs.batches import CannotFeed
from qtool.inputs.text import load_tokenizer
from qtool.model.layers import Layer
from qtool.model.skeleton import Skeleton
from qtool.numeric.blocks import BLOCK_FORMATS, SUPERBLOCK
from qtool.numeric.format import Format
from qtool.options import QuantizeOptions
from qtool.outputs.gguf.architecture import add_settings, family, frequency_divisors, tensor_names
from qtool.outputs.gguf.layout import Gguf
from qtool.outputs.gguf.mix import tensor_type
from qtool.outputs.gguf.vocabulary import add_vocabulary
from qtool.planning.assign import Schemes, assign
from qtool.recipe import Recipe
from qtool.storage.checkpoint import read_json
from qtool.storage.source import Source


def gguf_schemes(source: Source, skeleton: Skeleton, recipe: Recipe, options: QuantizeOptions) -> Schemes:
    metadata = gguf.GGUFWriter(None, family(skeleton.model))
    _check_recipe(recipe)
    # Of tied tensors the first counts, which is the embedding.
    keys = {name: key for key, name in reversed(skeleton.stored.items()) if key in skeleton.shapes}
    own_names = tensor_names(skeleton.model, keys.values())
    barred = {n: "tied to the embedding" for n, layer in skeleton.layers.items() if layer.weight_key not in own_names}
    every_kind = recipe.model_copy(update={"layers": ["linear", "embedding", "head"]})
    reasons = assign(skeleton.layers, every_kind, skeleton.stored, barred, fuse=False).reasons
    layers = [layer for name, layer in skeleton.layers.items() if name not in reasons]
    main, notes = _main_type(layers, recipe, options)
    output = skeleton.stored[f"{skeleton.name_of(skeleton.model.get_output_embeddings())}.weight"]
    formats: dict[str, Format] = {}
    for layer in layers:
        formats[layer.name] = BLOCK_FORMATS[
            tensor_type(
                main,
                own_names[layer.weight_key],
                layer.columns,
                skeleton.model.config.num_hidden_layers,
                is_output=skeleton.stored[layer.weight_key] == output,
                calibrated=recipe.needs_data,
            )
        ]
    notes += _describe(metadata, source, skeleton, main)
    layout = Gguf(
        names={name: own_names[key] for name, key in reversed(keys.items())},
        types={own_names[layer.weight_key]: formats[layer.name].name for layer in layers},
        metadata=metadata,
        divisors=frequency_divisors(skeleton.model),
    )
    for layer in layers:
        if objection := layout.objection(layer, formats[layer.name]):
            way = "--gguf-type Q4_0" if main == "Q4_K" and layer.columns % 32 == 0 else "--format auto"
            raise InputError(f"{objection} ({layer.name}). Use {way}.")
    return Schemes(layout, formats, reasons, notes)


def _check_recipe(recipe: Recipe) -> None:
    scheme = recipe.scheme
    if scheme.type not in ("int4", "int8") or "linear" not in recipe.layers:
        raise InputError(f"GGUF has no {scheme.type}. Use --method awq, gptq, best, int4 or int8, with --gguf-type.")
    if recipe.rules or scheme.granularity != "group" or scheme.group_size not in (None, 32):
        raise InputError("GGUF's types fix their groups and their mix. Drop the group size, granularity or rules.")


def _main_type(layers: list[Layer], recipe: Recipe, options: QuantizeOptions) -> tuple[str, list[str]]:
    if options.gguf_type or recipe.scheme.type == "int8":
        return options.gguf_type or "Q8_0", []
    if odd := abridged(map(str, sorted({layer.columns for layer in layers if layer.columns % SUPERBLOCK}))):
        return "Q4_0", [f"The type is Q4_0, since Q4_K's {SUPERBLOCK} does not divide a width of {odd}."]
    return "Q4_K", []


def _describe(metadata: gguf.GGUFWriter, source: Source, skeleton: Skeleton, main: str) -> list[str]:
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
    return add_settings(metadata, config) + add_vocabulary(metadata, tokenizer, stored, skeleton.vocabulary)
