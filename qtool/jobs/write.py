"""Carries out a plan, one block at a time. Whatever the writer has already is passed over."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import nn

from qtool.common.errors import InputError
from qtool.common.progress import tracked
from qtool.common.team import Team
from qtool.inputs.batches import Inputs
from qtool.jobs.block_loop import BlockLoop, Work
from qtool.jobs.journal import Journal, Output
from qtool.jobs.processes import team_for
from qtool.jobs.stores import Stores
from qtool.methods.distillation import split_windows
from qtool.methods.gradients import needing_gradients
from qtool.methods.guide import Guide, guided_length
from qtool.methods.log import Log, Shortfall
from qtool.methods.pipeline import Target
from qtool.methods.stage import BlockState, Server
from qtool.model.block import Block
from qtool.model.layers import fused_sets
from qtool.model.outline import held_keys
from qtool.model.store import ActivationStore
from qtool.model.stream import Stream
from qtool.numeric.format import Quantized
from qtool.numeric.sampling import evenly
from qtool.outputs.written import part_name
from qtool.planning.manifest import Manifest
from qtool.planning.plan import Plan
from qtool.storage.checkpoint import all_finite
from qtool.storage.read_ahead import reading_ahead
from qtool.storage.shards import ShardWriter


def write_weights(journal: Journal, stores: Stores) -> None:
    plan, done = journal.plan, journal.progress.blocks
    outline = plan.model.outline
    with reading_ahead(plan.model.checkpoint) as reader:

        def expect(index: int) -> None:
            keys = (key for name in outline.blocks[index : index + 1] for key in outline.keys_of(name))
            reader.expect(outline.stored[key] for key in keys)

        if plan.data.calibration and done < len(outline.blocks):
            _write_calibrated_blocks(journal, stores, _guide(journal, stores.on_disk), expect)
        elif done < len(outline.blocks):
            for count, name in enumerate(tracked("Quantizing", outline.blocks, start=done), done + 1):
                expect(count)
                for manifest, writer, _ in journal.outputs:
                    _write_without_data(plan, manifest, outline.keys_of(name), writer)
                journal.record(count, {})
    if any(output.writer.awaited for output in journal.outputs):  # or else the record may hold a distillation
        for manifest, writer, _ in journal.outputs:
            write_what_is_left(plan, manifest, writer)
        journal.record(len(outline.blocks), {})


def write_what_is_left(plan: Plan, manifest: Manifest, writer: ShardWriter) -> None:
    """A tensor at a time, with no data."""
    _write_without_data(plan, manifest, held_keys(plan.model.outline.stored), writer)
    for name in list(writer.awaited):
        derivation = manifest.further_tensors.get(name)
        writer.write(name, derivation.compute() if derivation else plan.model.checkpoint.read(name))


def _write_without_data(plan: Plan, manifest: Manifest, keys: list[str], writer: ShardWriter) -> None:
    outline, pipeline = plan.model.outline, plan.pipeline
    for together in _rounded_together(manifest, keys):
        if any(name in writer.awaited for key in together for name in manifest.specs_of(outline.stored[key])):
            layers = (key.removesuffix(".weight") for key in together)
            formats = {layer: manifest.formats[layer] for layer in layers if layer in manifest.formats}
            alone = Block("", nn.Module(), {key: plan.model.weights(key).to(plan.execution.device) for key in together})
            (state,) = pipeline.run(alone, outline.layers, [Target(formats, None, Log())], _server(manifest))
            _write_block(manifest, state, writer)


def _rounded_together(manifest: Manifest, keys: list[str]) -> list[list[str]]:
    """Each tensor alone, but for the layers that share a scale."""
    layers = {key.removesuffix(".weight"): key for key in keys}
    sharing = {
        name: key for name, key in layers.items() if name in manifest.formats and manifest.formats[name].shares_a_scale
    }
    joined = [[sharing[name] for name in names] for names in fused_sets(sharing, manifest.scope.fused)]
    return joined + [[key] for key in keys if key.removesuffix(".weight") not in sharing]


def _server(manifest: Manifest) -> Server:
    return Server(manifest.scope.fused, frozenset(manifest.cache_names), manifest.layout.dtype)


def _fitted_inputs(plan: Plan) -> Inputs:
    inputs = plan.data.calibration
    assert inputs
    return inputs.with_ids(split_windows(inputs.ids)[0]) if plan.distils else inputs


def _guide(journal: Journal, on_disk: Callable[[], ActivationStore]) -> Guide | None:
    plan, done = journal.plan, journal.progress.blocks
    skeleton = plan.model.outline.skeleton
    if not plan.running_recipe.is_guided:
        return None
    inputs, wanted = _fitted_inputs(plan), plan.recipe.guide_windows
    windows = torch.stack(evenly(inputs.ids.unbind(), wanted))[:, : guided_length(wanted, *inputs.ids.shape)]
    skeleton = skeleton.runnable(plan.execution.device, plan.execution.calibration_dtype)
    with needing_gradients(Log(), (), Shortfall.NO_GUIDE):
        guide = Guide.measured(skeleton, plan.model.weights, windows, (on_disk(), on_disk()), plan.options.seed, done)
        if windows.shape == inputs.ids.shape and all(len(batch) == 1 for batch in inputs.batches):
            sizes = [len(batch["input_ids"]) for batch in inputs.batches]
            return replace(guide, batch_sizes=sizes, halvings=journal.progress.halvings)
        return guide
    for manifest, _, own_log in () if done else journal.outputs:
        own_log.fall_short(manifest.formats, Shortfall.NO_GUIDE)
    return None


def _write_calibrated_blocks(
    journal: Journal, stores: Stores, guide: Guide | None, expect: Callable[[int], None]
) -> None:
    plan, progress = journal.plan, journal.progress
    inputs = _fitted_inputs(plan)
    skeleton = plan.model.outline.skeleton.runnable(plan.execution.device, plan.execution.calibration_dtype)
    # The smallest model of a set has the most at stake, so the searches that they share are made for it.
    rounded = (output for output in journal.outputs if not output.manifest.is_plain_floats)
    outputs = sorted(rounded, key=lambda output: output.manifest.packed_bytes)
    formats, server = [output.manifest.formats for output in outputs], _server(plan.manifest)
    work = Work(plan.pipeline, server, formats, inputs.probe, inputs.batches, guide, plan.options.seed, progress.blocks)
    work = replace(work, halvings=progress.halvings, recorded_halvings=progress.recorded_halvings)
    with team_for(plan, stores, inputs.probe, min(plan.execution.processes, len(inputs.batches))) as team:
        team.from_first(work)
        BlockLoop(skeleton, plan.model.weights, work, team, _Writer(journal, outputs, team), stores.new).run(expect)


@dataclass(frozen=True)
class _Writer:
    journal: Journal
    outputs: list[Output]
    team: Team

    def log(self, model: int) -> Log:
        return self.outputs[model].log

    def write_layer(self, model: int, name: str, quantized: Quantized) -> None:
        write_layer(self.outputs[model].manifest, name, quantized, self.outputs[model].writer)

    def write_block(self, model: int, state: BlockState) -> None:
        _write_block(self.outputs[model].manifest, state, self.outputs[model].writer)

    def record(self, blocks: int, streams: Mapping[str, Stream]) -> None:
        self.journal.record(blocks, streams, self.team)

    def restore(self, streams: Mapping[str, Stream]) -> None:
        self.journal.restore(streams, self.team)


def write_layer(manifest: Manifest, layer: str, quantized: Quantized, writer: ShardWriter) -> None:
    logging.getLogger("qtool").debug("%s: written as %s", layer, quantized.format)
    outline = manifest.model.outline
    stored = outline.stored[outline.layers[layer].weight_key]
    for part, tensor in manifest.layout.pack(quantized).items():
        if part_name(stored, part) in writer.awaited:
            writer.write(part_name(stored, part), tensor)


def _write_block(manifest: Manifest, state: BlockState, writer: ShardWriter) -> None:
    for layer, quantized in state.rounded.items():
        write_layer(manifest, layer, quantized, writer)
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
