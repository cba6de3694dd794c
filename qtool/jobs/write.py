"""Carries out a plan, one block at a time, into a folder."""

import shutil
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torch import nn

from qtool.errors import InputError
from qtool.methods.stages import quantize_block
from qtool.methods.work import Calibration, Log, Work
from qtool.model.block import Block
from qtool.model.outline import BARE_LAYERS_KEY
from qtool.model.skeleton import Skeleton
from qtool.model.store import ActivationStore
from qtool.model.stream import Stream
from qtool.outputs.written import part_name
from qtool.planning.plan import Plan
from qtool.planning.stock_loader import needs_unpacking
from qtool.progress import tracked
from qtool.recipe import RECIPE_FILE
from qtool.storage.checkpoint import CONFIG_FILE, all_finite, read_json, write_json
from qtool.storage.shards import ShardWriter
from qtool.storage.side_files import REPORT_FILE


def write_folder(plan: Plan, folder: Path, new_store: Callable[[], ActivationStore]) -> Log:
    _write_config_and_side_files(plan, folder)
    writer = ShardWriter(folder, plan.specs)
    outline, checkpoint = plan.outline, plan.checkpoint
    weights = outline.weights_in(checkpoint)
    log = _write_blocks(plan, outline, writer, new_store) if isinstance(outline, Skeleton) else Log()
    # Of tied tensors the first counts, which is the embedding and not the head.
    for key in {outline.stored[key]: key for key in reversed(outline.outer_keys)}.values():
        alone = Block("", nn.Module(), {key: weights(key).to(plan.device)})
        _write_work(plan, Work(alone, outline.layers, plan.formats), None, writer)
    for name in writer.awaited:
        writer.write(name, checkpoint.read(name))
    return log


def _write_blocks(plan: Plan, skeleton: Skeleton, writer: ShardWriter, new_store: Callable[[], ActivationStore]) -> Log:
    weights = skeleton.weights_in(plan.checkpoint)
    log = Log()
    if plan.calibration:
        skeleton = skeleton.runnable(plan.device, plan.calibration_dtype)
        batches, scratch = plan.calibration.batches, new_store()
        probes = Stream.start(skeleton, weights, [plan.calibration.probe], ActivationStore())
        exact = Stream.start(skeleton, weights, batches, new_store())
        rounded = Stream.start(skeleton, weights, batches, new_store()) if plan.recipe.compensates else None
    for name in tracked("Quantizing", skeleton.blocks):
        work = Work(skeleton.load_block(name, weights, plan.device), skeleton.layers, plan.formats, log)
        calibration = None
        if plan.calibration:
            calibration = Calibration(probes.call(0), exact, rounded, scratch, plan.options.seed)
            probes.advance(work.block)
        _write_work(plan, work, calibration, writer)
        del work  # before the next block loads
    return log


def _write_work(plan: Plan, work: Work, calibration: Calibration | None, writer: ShardWriter) -> None:
    stored = plan.outline.stored
    for layer, quantized in quantize_block(work, plan.recipe, calibration):
        for part, tensor in plan.layout.pack(quantized).items():
            writer.write(part_name(stored[layer.weight_key], part), tensor)
    awaited = set(writer.awaited)
    for name, tensor in {stored[key]: tensor for key, tensor in work.block.tensors.items()}.items():
        if name in awaited:
            narrowed = tensor.to(plan.specs[name].dtype)
            if tensor.dtype != narrowed.dtype and not all_finite(narrowed):
                raise InputError(f"Scaling takes {name} beyond the range of its dtype. Use --method gptq.")
            writer.write(name, narrowed)


def _write_config_and_side_files(plan: Plan, folder: Path) -> None:
    for file in set(plan.source.side_files) - {REPORT_FILE}:
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(plan.source.folder / file, folder / file)
    if plan.options.has_budget:
        (folder / RECIPE_FILE).write_text(plan.recipe.to_yaml(), encoding="utf-8")
    outline = plan.outline
    if isinstance(outline, Skeleton):
        config = read_json(plan.source.folder / CONFIG_FILE)
        if not outline.model.all_tied_weights_keys:
            config["tie_word_embeddings"] = False
            if "tie_word_embeddings" in (config.get("text_config") or {}):
                config["text_config"]["tie_word_embeddings"] = False
        if not outline.is_remote:
            config["architectures"] = [type(outline.model).__name__]
    else:
        layers = outline.layers.values()
        config = {BARE_LAYERS_KEY: {outline.stored[layer.weight_key]: asdict(layer) for layer in layers}}
    write_json(folder / CONFIG_FILE, config | {"quantization_config": _quantization_config(plan)})


def _quantization_config(plan: Plan) -> dict[str, Any]:
    formats, layers, switches = dict(plan.formats), dict(plan.outline.layers), {}
    if isinstance(plan.outline, Skeleton) and plan.layout.loader_package:
        for name, alias in plan.outline.text_only_names.items():
            layers[alias] = replace(layers[name], name=alias)
            if name in formats:
                formats[alias] = formats[name]
        if needs_unpacking(plan.outline, plan.formats, plan.layout):
            switches["dequantize"] = True
    return {"quant_method": plan.layout.name, **plan.layout.describe(formats, layers), **switches}
