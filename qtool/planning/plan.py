"""The plan of a whole job on a checkpoint."""

import hashlib
import json
import math
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch

from qtool.devices import calibration_dtype, resolve_device
from qtool.errors import InputError
from qtool.inputs.batches import Inputs
from qtool.inputs.feeder import Feeder
from qtool.model.outline import Outline, bare_outline, guess_layers
from qtool.model.skeleton import Skeleton, float_skeleton
from qtool.numeric.format import Format
from qtool.options import QuantizeOptions
from qtool.outputs.layout import Layout
from qtool.outputs.native import Native
from qtool.outputs.written import part_name
from qtool.planning.assign import Schemes, assign
from qtool.planning.choose_layout import choose_layout
from qtool.planning.float_parts import barred_layers, notes_on_float_tensors
from qtool.planning.gguf_schemes import gguf_schemes
from qtool.planning.memory import Footprint, bare_footprint, footprint
from qtool.recipe import Recipe
from qtool.storage.checkpoint import Checkpoint, Header, main_dtype
from qtool.storage.fp8 import holds_fp8
from qtool.storage.shards import Shard
from qtool.storage.source import Source, open_source
from qtool.version import VERSION

_OVERLAP_TOLERATED = 0.1


@dataclass(frozen=True)
class Plan:
    options: QuantizeOptions
    recipe: Recipe
    source: Source
    checkpoint: Checkpoint
    """The source's, with a tensor for each of the model's."""
    outline: Outline
    """A `Skeleton`, unless the source is a bare weights file."""
    device: torch.device
    memory: Footprint
    notes: list[str]
    layout: Layout
    formats: dict[str, Format]
    """By layer."""
    reasons: dict[str, str]
    """Why each other layer stays float."""
    scheme_notes: list[str]
    calibration: Inputs | None = None
    calibration_dtype: torch.dtype = torch.float32
    survey: Inputs | None = None
    """The text on which a size budget measures the layers."""
    evaluation: Inputs | None = None

    def with_recipe(self, recipe: Recipe) -> "Plan":
        """For a recipe that differs only in its schemes and the layers that they apply to."""
        layout, formats, reasons, notes = _schemes(self.source, self.outline, recipe, self.options)
        return replace(self, recipe=recipe, layout=layout, formats=formats, reasons=reasons, scheme_notes=notes)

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

    def specs_of(self, tensor: str) -> Header:
        """What one of the source's tensors becomes."""
        if (layer := self.packed_layers.get(tensor)) is None:
            return self.layout.float_specs(tensor, self.checkpoint.specs[tensor])
        parts = self.layout.specs(self.outline.layers[layer], self.formats[layer])
        return {part_name(tensor, part): spec for part, spec in parts.items()}

    @property
    def packed_bytes(self) -> int:
        return sum(spec.nbytes for name in self.packed_layers for spec in self.specs_of(name).values())

    @property
    def packed_weights(self) -> int:
        return sum(math.prod(self.checkpoint.specs[name].shape) for name in self.packed_layers)

    @cached_property
    def specs(self) -> Header:
        """Every tensor of the output, in the model's order."""
        specs: Header = {}
        for name in dict.fromkeys([*self.outline.stored.values(), *self.checkpoint.specs]):
            if name not in self.outline.duplicates:
                specs |= self.specs_of(name)
        return specs

    @cached_property
    def shards(self) -> list[Shard]:
        return self.layout.files(self.specs, self.options.shard_size)

    @property
    def output_bytes(self) -> int:
        return sum(shard.nbytes for shard in self.shards)

    @property
    def fingerprint(self) -> str:
        texts = [windows and windows.digest for windows in (self.calibration, self.survey, self.evaluation)]
        settings = [self.recipe.model_dump(), self.layout.name, self.max_kl, self.options.seed, self.device.type]
        settings += [self.options.no_eval, self.options.bits, self.options.max_size, self.options.shard_size]
        settings += [self.options.trust_remote_code, self.options.gguf_type]
        return hashlib.sha256(json.dumps([VERSION, self.source.identity, settings, texts]).encode()).hexdigest()


def plan_job(name: str | Path, options: QuantizeOptions) -> Plan:
    recipe, device = options.resolved_recipe(), resolve_device(options.device)
    source = open_source(name, options.revision)
    return _bare_plan(source, recipe, options, device) if source.is_bare else make_plan(source, recipe, options, device)


def make_plan(
    source: Source, recipe: Recipe, options: QuantizeOptions, device: torch.device, *, compare_ties: bool = False
) -> Plan:
    skeleton, checkpoint = float_skeleton(
        source.checkpoint, compare_ties=compare_ties, trusted=options.trust_remote_code
    )
    schemes, notes = _schemes(source, skeleton, recipe, options), notes_on_float_tensors(skeleton)
    if holds_fp8(checkpoint):
        notes.append("The source is FP8. It is dequantized to bf16, and that is the float model in every comparison.")
    data, evaluation = _inputs(Feeder(source.folder, skeleton, options.text_column), recipe, options, notes)
    calibration, survey = data if recipe.needs_data else None, data if options.has_budget else None
    dtype, compute = main_dtype(checkpoint.specs), calibration_dtype(device)
    memory = footprint(skeleton, dtype, calibration, compute, evaluation, recipe)
    plan = Plan(options, recipe, source, checkpoint, skeleton, device, memory, notes, *schemes)
    return replace(plan, calibration=calibration, calibration_dtype=compute, survey=survey, evaluation=evaluation)


def _inputs(
    feeder: Feeder, recipe: Recipe, options: QuantizeOptions, notes: list[str]
) -> tuple[Inputs | None, Inputs | None]:
    """To calibrate on, and to evaluate on. Adds to `notes`."""
    data = evaluation = None
    if recipe.needs_data or options.has_budget:
        data = feeder.inputs("calibration", options.calib, options.samples, options.seq_len)
    elif options.calib or options.samples:
        notes.append(f"{options.method_name} needs no data, so --calib and --samples have no effect.")
    if not options.no_eval:
        evaluation = feeder.inputs("evaluation", options.eval, options.eval_samples, options.seq_len)
    elif options.eval or options.eval_samples:
        notes.append("With --no-eval, --eval and --eval-samples have no effect.")
    notes += [note for inputs in (data, evaluation) if inputs for note in inputs.notes]
    if data and evaluation and (share := evaluation.share_within(data)) > _OVERLAP_TOLERATED:
        notes.append(f"{share:.0%} of the evaluation data is calibration data too, which flatters the result.")
    return data, evaluation


def _bare_plan(source: Source, recipe: Recipe, options: QuantizeOptions, device: torch.device) -> Plan:
    """For one weights file, with no model to run."""
    cause = f"{source.name} is a bare weights file, with no model to run"
    if recipe.needs_data or options.max_kl is not None or options.eval or options.has_budget:
        raise InputError(
            f"{cause} on text. Give the model's folder, or a data-free --method with no gate, text or budget."
        )
    if options.writes_gguf or options.format not in ("auto", Native.name):
        raise InputError(f"{cause}, so no stock loader could open the result. Use --format auto.")
    specs = source.checkpoint.specs
    outline = bare_outline(guess_layers(specs, "embedding" if recipe.layers == ["embedding"] else "linear"), specs)
    schemes = _schemes(source, outline, recipe, options)
    return Plan(options, recipe, source, source.checkpoint, outline, device, bare_footprint(specs), [], *schemes)


def _schemes(source: Source, outline: Outline, recipe: Recipe, options: QuantizeOptions) -> Schemes:
    if options.writes_gguf and isinstance(outline, Skeleton):
        return gguf_schemes(source, outline, recipe, options)
    wanted = Native.name if source.is_bare else options.format
    barred = barred_layers(outline) if isinstance(outline, Skeleton) else {}
    assignment = assign(outline.layers, recipe, outline.stored, barred, fuse=not source.is_bare)
    layout, notes = choose_layout(wanted, outline, assignment, main_dtype(source.checkpoint.specs))
    adapted = {name: layout.adapted(outline.layers[name], number) for name, number in assignment.formats.items()}
    if adapted != assignment.formats:
        notes.append(f"Experts are symmetric, as the loaders of the {layout.name} layout require.")
    formats = {name: layout.stored(number) for name, number in adapted.items()}
    return Schemes(layout, formats, assignment.reasons, [*assignment.notes, *notes, *layout.cautions(formats)])
