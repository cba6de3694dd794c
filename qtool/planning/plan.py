"""The plan of a whole job on a checkpoint."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from qtool.devices import calibration_dtype
from qtool.errors import InputError, abridged
from qtool.model.layers import is_within
from qtool.model.outline import Outline, bare_outline, guess_layers
from qtool.model.skeleton import Skeleton
from qtool.numeric.format import Format
from qtool.options import QuantizeOptions
from qtool.outputs.layout import Layout
from qtool.outputs.native import Native
from qtool.outputs.written import part_name
from qtool.planning.assign import assign
from qtool.planning.choose_layout import choose_layout
from qtool.planning.memory import Footprint, bare_footprint, footprint, machine_bytes
from qtool.recipe import Recipe, matches
from qtool.storage.checkpoint import Header, main_dtype
from qtool.storage.shards import lay_out
from qtool.storage.source import Source
from qtool.text import Tokenizer, Windows
from qtool.version import VERSION


@dataclass(frozen=True)
class Plan:
    options: QuantizeOptions
    recipe: Recipe
    source: Source
    outline: Outline
    """A `Skeleton`, unless the source is a bare weights file."""
    layout: Layout
    formats: dict[str, Format]
    """By layer."""
    reasons: dict[str, str]
    """Why each other layer stays float."""
    calibration: Windows | None
    evaluation: Windows | None
    device: torch.device
    memory: Footprint
    notes: list[str]

    @property
    def output(self) -> Path:
        return self.options.output.resolve()

    @property
    def max_kl(self) -> float:
        return self.recipe.max_kl if self.options.max_kl is None else self.options.max_kl

    @cached_property
    def packed_layers(self) -> dict[str, str]:
        """The layer behind each source tensor that is quantized."""
        return {self.outline.stored[self.outline.layers[name].weight_key]: name for name in self.formats}

    def packed_specs(self, tensor: str) -> Header:
        layer = self.packed_layers[tensor]
        parts = self.layout.specs(self.outline.layers[layer], self.formats[layer])
        return {part_name(tensor, part): spec for part, spec in parts.items()}

    @cached_property
    def specs(self) -> Header:
        """Every tensor of the output, in the model's order."""
        held = self.source.checkpoint.specs
        specs: Header = {}
        for name in dict.fromkeys([*self.outline.stored.values(), *held]):
            if name not in self.outline.duplicates:
                specs |= self.packed_specs(name) if name in self.packed_layers else {name: held[name]}
        return specs

    @cached_property
    def output_bytes(self) -> int:
        return sum(shard.nbytes for shard in lay_out(self.specs))

    @property
    def fingerprint(self) -> str:
        texts = [windows and windows.digest for windows in (self.calibration, self.evaluation)]
        settings = [self.recipe.model_dump(), self.layout.name, self.max_kl, self.options.seed, self.device.type]
        settings.append(self.options.no_eval)
        return hashlib.sha256(json.dumps([VERSION, self.source.identity, settings, texts]).encode()).hexdigest()


def make_plan(
    source: Source, skeleton: Skeleton, recipe: Recipe, options: QuantizeOptions, device: torch.device
) -> Plan:
    dtype = main_dtype(source.checkpoint.specs)
    assignment = assign(skeleton.layers, recipe, skeleton.stored, _barred_layers(skeleton), fuse=True)
    layout, notes = choose_layout(options.format, skeleton.layers, assignment, dtype, skeleton.model.config.model_type)
    formats = {name: layout.stored(number) for name, number in assignment.formats.items()}
    notes = [*assignment.notes, *notes, *layout.cautions(formats), *_large_float_tensors(skeleton)]

    calibration = evaluation = None
    if recipe.needs_data or not options.no_eval:
        if skeleton.model.get_output_embeddings() is None:
            raise InputError("The model has no output head to run it up to. Use a data-free --method with --no-eval.")
        tokenizer = Tokenizer(source.folder, skeleton)
        if recipe.needs_data:
            calibration = tokenizer.windows("calibration", options.calib, options.samples, options.seq_len)
        if not options.no_eval:
            evaluation = tokenizer.windows("evaluation", options.eval, options.eval_samples, options.seq_len)
    notes += [note for windows in (calibration, evaluation) if windows for note in windows.notes]
    if not recipe.needs_data and (options.calib or options.samples):
        notes.append(f"{options.method_name} needs no data, so --calib and --samples have no effect.")
    if options.no_eval and (options.eval or options.eval_samples):
        notes.append("With --no-eval, --eval and --eval-samples have no effect.")

    calibration_ids, evaluation_ids = (windows.ids if windows else None for windows in (calibration, evaluation))
    memory = footprint(
        skeleton, dtype, calibration_ids, calibration_dtype(device), evaluation_ids, compensates=recipe.compensates
    )
    if memory.peak_bytes > machine_bytes():
        notes.append("The expected peak is more than this machine's memory.")
    return Plan(
        options, recipe, source, skeleton, layout, formats, assignment.reasons,
        calibration, evaluation, device, memory, list(dict.fromkeys(notes)),
    )  # fmt: skip


def make_bare_plan(source: Source, recipe: Recipe, options: QuantizeOptions, device: torch.device) -> Plan:
    """For one weights file, with no model to run."""
    cause = f"{source.name} is a bare weights file, with no model to run"
    if recipe.needs_data or options.max_kl is not None or options.eval:
        raise InputError(
            f"{cause} on text. Give the model's folder, or a data-free --method without --eval or --max-kl."
        )
    if options.format not in ("auto", Native.name):
        raise InputError(f"{cause}, so no stock loader could open the result. Use --format auto.")
    specs = source.checkpoint.specs
    outline = bare_outline(guess_layers(specs, "embedding" if recipe.layers == ["embedding"] else "linear"), specs)
    assignment = assign(outline.layers, recipe, outline.stored, {}, fuse=False)
    layout, _ = choose_layout(Native.name, outline.layers, assignment, main_dtype(specs), "")
    formats = {name: layout.stored(number) for name, number in assignment.formats.items()}
    notes = [*assignment.notes, *layout.cautions(formats)]
    memory = bare_footprint(specs)
    return Plan(
        options, recipe, source, outline, layout, formats, assignment.reasons, None, None, device, memory, notes
    )


def _barred_layers(skeleton: Skeleton) -> dict[str, str]:
    in_fp32 = skeleton.model._keep_in_fp32_modules or ()
    outer, barred = set(skeleton.outer_keys), {}
    for name, layer in skeleton.layers.items():
        if layer.kind == "linear" and layer.weight_key in outer:
            barred[name] = "outside the decoder's blocks"
        elif any(matches(pattern, name) for pattern in in_fp32):
            barred[name] = "the architecture keeps it in fp32"
    return barred


def _large_float_tensors(skeleton: Skeleton) -> list[str]:
    """A warning where much of the blocks' weight is in no layer that qtool knows, such as stacked experts."""
    weights = {layer.weight_key for layer in skeleton.layers.values()}
    sizes = {key: p.numel() for key, p in skeleton.model.named_parameters() if is_within(key, skeleton.blocks[0])}
    others = [key for key in sizes if key not in weights and skeleton.model.get_parameter(key).dim() > 1]
    share = sum(sizes[key] for key in others) / max(sum(sizes.values()), 1)
    return [f"{share:.0%} of a block stays float, being no linear layer: {abridged(others)}."] if share > 0.1 else []
