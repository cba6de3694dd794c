"""Carries out a plan, one block at a time. Whatever the writer has already is passed over."""

import logging
from collections.abc import Callable

from torch import nn

from qtool.errors import InputError
from qtool.jobs.journal import Journal
from qtool.methods.head import round_head
from qtool.methods.stages import quantize_block
from qtool.methods.work import Calibration, Work
from qtool.model.block import Block
from qtool.model.layers import Layer
from qtool.model.skeleton import Skeleton
from qtool.model.store import ActivationStore
from qtool.model.stream import Stream
from qtool.numeric.format import Quantized
from qtool.outputs.written import part_name
from qtool.planning.plan import Plan
from qtool.progress import tracked
from qtool.storage.checkpoint import all_finite
from qtool.storage.shards import ShardWriter


def write_weights(journal: Journal, new_store: Callable[[], ActivationStore]) -> None:
    plan, writer, done = journal.plan, journal.writer, journal.progress.blocks
    blocks = plan.outline.blocks
    if plan.calibration and done < len(blocks):
        _write_calibrated_blocks(journal, new_store)
    elif done < len(blocks):
        for count, name in enumerate(tracked("Quantizing", blocks, start=done), done + 1):
            _write_without_data(plan, plan.outline.keys_of(name), writer)
            journal.record(count, {})
    write_what_is_left(plan, writer)
    journal.record(len(blocks), {})


def write_what_is_left(plan: Plan, writer: ShardWriter) -> None:
    """A tensor at a time, with no data."""
    # Of tied tensors the first counts, which is the embedding and not the head.
    first_keys = {name: key for key, name in reversed(plan.outline.stored.items())}
    for key in first_keys.values():
        _write_without_data(plan, [key], writer)
    for name in list(writer.awaited):
        writer.write(name, plan.checkpoint.read(name))


def _write_without_data(plan: Plan, keys: list[str], writer: ShardWriter) -> None:
    outline, weights = plan.outline, plan.outline.weights_in(plan.checkpoint)
    for key in keys:
        if any(name in writer.awaited for name in plan.specs_of(outline.stored[key])):
            alone, layer = Block("", nn.Module(), {key: weights(key).to(plan.device)}), key.removesuffix(".weight")
            formats = {layer: plan.formats[layer]} if layer in plan.formats else {}
            _write_work(plan, Work(alone, outline.layers, formats), None, writer)


def _write_calibrated_blocks(journal: Journal, new_store: Callable[[], ActivationStore]) -> None:
    plan, progress = journal.plan, journal.progress
    assert plan.calibration and isinstance(plan.outline, Skeleton)
    skeleton = plan.outline.runnable(plan.device, plan.calibration_dtype)
    weights, scratch = skeleton.weights_in(plan.checkpoint), new_store()
    streams = {"probe": Stream.start(skeleton, weights, [plan.calibration.probe], ActivationStore())}
    for name in ("exact", "rounded") if plan.recipe.compensates else ("exact",):
        streams[name] = Stream.start(skeleton, weights, plan.calibration.batches, new_store())
    journal.restore(streams)
    for count, name in enumerate(tracked("Quantizing", skeleton.blocks, start=progress.blocks), progress.blocks + 1):
        work = Work(skeleton.load_block(name, weights, plan.device), skeleton.layers, plan.formats, progress.log)
        probe = streams["probe"].call(0)
        streams["probe"].advance(work.block)
        calibration = Calibration(probe, streams["exact"], streams.get("rounded"), scratch, plan.options.seed)
        _write_work(plan, work, calibration, journal.writer)
        del work  # before the next block loads
        if count == len(skeleton.blocks):
            if "rounded" in streams and (table := skeleton.output_table) and table in plan.formats:
                _write_head(journal, skeleton.layers[table], streams["rounded"])
            journal.record(count, {})
        elif all(stream.can_be_saved for stream in streams.values()):
            journal.record(count, streams)


def _write_head(journal: Journal, layer: Layer, rounded: Stream) -> None:
    plan = journal.plan
    weight = plan.outline.weights_in(plan.checkpoint)(layer.weight_key).to(plan.device)
    quantized = round_head(layer, weight, plan.formats[layer.name], rounded, journal.progress.log)
    _write_layer(plan, layer, quantized, journal.writer)


def _write_layer(plan: Plan, layer: Layer, quantized: Quantized, writer: ShardWriter) -> None:
    logging.getLogger("qtool").debug("%s: written as %s", layer.name, quantized.format)
    for part, tensor in plan.layout.pack(quantized).items():
        if (name := part_name(plan.outline.stored[layer.weight_key], part)) in writer.awaited:
            writer.write(name, tensor)


def _write_work(plan: Plan, work: Work, calibration: Calibration | None, writer: ShardWriter) -> None:
    stored = plan.outline.stored
    for layer, quantized in quantize_block(work, plan.recipe, calibration):
        _write_layer(plan, layer, quantized, writer)
    for name, tensor in {stored[key]: tensor for key, tensor in work.block.tensors.items()}.items():
        if name in writer.awaited:
            narrowed = tensor.to(plan.specs[name].dtype)
            if tensor.dtype != narrowed.dtype and not all_finite(narrowed):
                raise InputError(f"Scaling takes {name} beyond the range of its dtype. Use --method gptq.")
            writer.write(name, narrowed)
