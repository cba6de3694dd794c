"""Carries out a plan, one block at a time. Whatever the writer has already is passed over."""

import logging
from collections.abc import Callable

from torch import nn

from qtool.common.errors import InputError
from qtool.common.progress import tracked
from qtool.jobs.journal import Journal
from qtool.methods.calibration import Calibration
from qtool.methods.head import round_head
from qtool.methods.log import Log
from qtool.methods.stage import BlockState, Server
from qtool.methods.tables import round_tables, with_tables
from qtool.model.block import Block
from qtool.model.layers import fused_sets
from qtool.model.skeleton import Skeleton
from qtool.model.store import ActivationStore
from qtool.model.stream import Batch, Stream
from qtool.numeric.format import Quantized
from qtool.outputs.written import part_name
from qtool.planning.manifest import Manifest
from qtool.planning.plan import Plan
from qtool.storage.checkpoint import all_finite
from qtool.storage.shards import ShardWriter


def write_weights(journal: Journal, new_store: Callable[[], ActivationStore]) -> None:
    plan, writer, done = journal.plan, journal.writer, journal.progress.blocks
    outline = plan.model.outline
    if plan.data.calibration and done < len(outline.blocks):
        _write_calibrated_blocks(journal, new_store)
    elif done < len(outline.blocks):
        for count, name in enumerate(tracked("Quantizing", outline.blocks, start=done), done + 1):
            _write_without_data(plan, outline.keys_of(name), writer)
            journal.record(count, {})
    write_what_is_left(plan, writer)
    journal.record(len(outline.blocks), {})


def write_what_is_left(plan: Plan, writer: ShardWriter) -> None:
    """A tensor at a time, with no data."""
    # Of tied tensors the first counts, which is the embedding and not the head.
    first_keys = {name: key for key, name in reversed(plan.model.outline.stored.items())}
    _write_without_data(plan, list(first_keys.values()), writer)
    for name in list(writer.awaited):
        writer.write(name, plan.model.checkpoint.read(name))


def _write_without_data(plan: Plan, keys: list[str], writer: ShardWriter) -> None:
    manifest, outline, pipeline = plan.manifest, plan.model.outline, plan.pipeline
    for together in _rounded_together(manifest, keys):
        if any(name in writer.awaited for key in together for name in manifest.specs_of(outline.stored[key])):
            layers = (key.removesuffix(".weight") for key in together)
            formats = {layer: manifest.formats[layer] for layer in layers if layer in manifest.formats}
            alone = Block("", nn.Module(), {key: plan.model.weights(key).to(plan.execution.device) for key in together})
            _write_block(manifest, pipeline.run(alone, outline.layers, formats, None, Log(), _server(manifest)), writer)


def _rounded_together(manifest: Manifest, keys: list[str]) -> list[list[str]]:
    """Each tensor alone, but for the layers that share a scale."""
    layers = {key.removesuffix(".weight"): key for key in keys}
    sharing = {
        name: key for name, key in layers.items() if name in manifest.formats and manifest.formats[name].shares_a_scale
    }
    joined = [[sharing[name] for name in names] for names in fused_sets(sharing, manifest.scope.fused)]
    return joined + [[key] for key in keys if key.removesuffix(".weight") not in sharing]


def _server(manifest: Manifest) -> Server:
    return Server(manifest.scope.fused, manifest.cache_names.keys(), manifest.layout.dtype)


def _write_calibrated_blocks(journal: Journal, new_store: Callable[[], ActivationStore]) -> None:
    plan, progress = journal.plan, journal.progress
    inputs, weights, device = plan.data.calibration, plan.model.weights, plan.execution.device
    assert inputs
    skeleton = plan.model.outline.skeleton.runnable(device, plan.execution.calibration_dtype)
    streams = {
        "probe": Stream.start(skeleton, weights, [inputs.probe], ActivationStore()),
        "float": Stream.start(skeleton, weights, inputs.batches, new_store()),
    }
    if plan.pipeline.compensates:
        streams["quantized"] = _quantized_stream(journal, skeleton, inputs.batches, new_store)
    journal.restore(streams)
    scratch = new_store()
    for count, name in enumerate(tracked("Quantizing", skeleton.blocks, start=progress.blocks), progress.blocks + 1):
        block, probe = skeleton.load_block(name, weights, device), streams["probe"].call(0)
        streams["probe"].advance(block)
        calibration = Calibration(probe, streams["float"], streams.get("quantized"), scratch, plan.options.seed)
        state = plan.pipeline.run(
            block, skeleton.layers, plan.manifest.formats, calibration, progress.log, _server(plan.manifest)
        )
        _write_block(plan.manifest, state, journal.writer)
        del block, state  # before the next block loads
        if count == len(skeleton.blocks):
            if "quantized" in streams:
                _write_head(journal, streams["quantized"])
            journal.record(count, {})
        elif all(stream.can_be_saved for stream in streams.values()):
            journal.record(count, streams)


def _quantized_stream(
    journal: Journal, skeleton: Skeleton, batches: list[Batch], new_store: Callable[[], ActivationStore]
) -> Stream:
    """It starts from the rounded embeddings, which are written here. A resumed run rounds them again, alike."""
    manifest, weights = journal.plan.manifest, journal.plan.model.weights
    log = Log() if journal.progress.blocks else journal.progress.log
    tables = round_tables(skeleton, weights, manifest.formats, batches, new_store, log)
    for name in tables:
        _write_layer(manifest, name, tables[name], journal.writer)
    stream = Stream.start(skeleton, with_tables(skeleton, weights, tables), batches, new_store())
    tables.clear()
    return stream


def _write_head(journal: Journal, stream: Stream) -> None:
    plan = journal.plan
    skeleton, formats = plan.model.outline.skeleton, plan.manifest.formats
    if skeleton.output_table in formats and skeleton.layers[skeleton.output_table].kind == "head":
        layer = skeleton.layers[skeleton.output_table]
        weight = plan.model.weights(layer.weight_key).to(plan.execution.device)
        format = formats[layer.name].for_peak(float(weight.abs().max()))
        quantized = round_head(layer, weight, format, stream, journal.progress.log)
        _write_layer(plan.manifest, layer.name, quantized, journal.writer)


def _write_layer(manifest: Manifest, layer: str, quantized: Quantized, writer: ShardWriter) -> None:
    logging.getLogger("qtool").debug("%s: written as %s", layer, quantized.format)
    outline = manifest.model.outline
    stored = outline.stored[outline.layers[layer].weight_key]
    for part, tensor in manifest.layout.pack(quantized).items():
        if part_name(stored, part) in writer.awaited:
            writer.write(part_name(stored, part), tensor)


def _write_block(manifest: Manifest, state: BlockState, writer: ShardWriter) -> None:
    for layer, quantized in state.rounded.items():
        _write_layer(manifest, layer, quantized, writer)
    for module, rounding in state.serving.items():
        for part, tensor in manifest.layout.pack_serving(rounding).items():
            if (name := manifest.serving_name(module, part)) in writer.awaited:
                writer.write(name, tensor)
    stored = manifest.model.outline.stored
    for name, tensor in {stored[key]: tensor for key, tensor in state.block.tensors.items()}.items():
        if name in writer.awaited:
            narrowed = tensor.to(manifest.specs[name].dtype)
            if tensor.dtype != narrowed.dtype and not all_finite(narrowed):
                raise InputError(f"Scaling takes {name} beyond the range of its dtype. Use --method gptq.")
            writer.write(name, narrowed)
