"""The plan of a whole job on a checkpoint."""

import hashlib
import json
import math
from dataclasses import dataclass, replace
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
    calibration: Windows | None
    survey: Windows | None
    """The text on which a size budget measures the layers."""
    evaluation: Windows | None
    device: torch.device
    memory: Footprint
    notes: list[str]
    layout: Layout
    formats: dict[str, Format]
    """By layer."""
    reasons: dict[str, str]
    """Why each other layer stays float."""
    scheme_notes: list[str]

    def with_recipe(self, recipe: Recipe) -> "Plan":
        """For a recipe that differs only in its schemes and the layers that they apply to."""
        layout, formats, reasons, notes = _schemes(self.source, self.outline, recipe, self.options.format)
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

    def packed_specs(self, tensor: str) -> Header:
        layer = self.packed_layers[tensor]
        parts = self.layout.specs(self.outline.layers[layer], self.formats[layer])
        return {part_name(tensor, part): spec for part, spec in parts.items()}

    @property
    def packed_bytes(self) -> int:
        return sum(spec.nbytes for name in self.packed_layers for spec in self.packed_specs(name).values())

    @property
    def packed_weights(self) -> int:
        return sum(math.prod(self.source.checkpoint.specs[name].shape) for name in self.packed_layers)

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
        texts = [windows and windows.digest for windows in (self.calibration, self.survey, self.evaluation)]
        settings = [self.recipe.model_dump(), self.layout.name, self.max_kl, self.options.seed, self.device.type]
        settings += [self.options.no_eval, self.options.bits, self.options.max_size]
        return hashlib.sha256(json.dumps([VERSION, self.source.identity, settings, texts]).encode()).hexdigest()


def make_plan(
    source: Source, skeleton: Skeleton, recipe: Recipe, options: QuantizeOptions, device: torch.device
) -> Plan:
    schemes, notes = _schemes(source, skeleton, recipe, options.format), _large_float_tensors(skeleton)
    needs_text = recipe.needs_data or options.has_budget
    text = evaluation = None
    if needs_text or not options.no_eval:
        if skeleton.model.get_output_embeddings() is None:
            raise InputError("The model has no output head to run it up to. Use a data-free --method with --no-eval.")
        tokenizer = Tokenizer(source.folder, skeleton)
        if needs_text:
            text = tokenizer.windows("calibration", options.calib, options.samples, options.seq_len)
        if not options.no_eval:
            evaluation = tokenizer.windows("evaluation", options.eval, options.eval_samples, options.seq_len)
    notes += [note for windows in (text, evaluation) if windows for note in windows.notes]
    if not needs_text and (options.calib or options.samples):
        notes.append(f"{options.method_name} needs no data, so --calib and --samples have no effect.")
    if options.no_eval and (options.eval or options.eval_samples):
        notes.append("With --no-eval, --eval and --eval-samples have no effect.")

    calibration, survey = text if recipe.needs_data else None, text if options.has_budget else None
    calibration_ids, evaluation_ids = (windows.ids if windows else None for windows in (calibration, evaluation))
    memory = footprint(
        skeleton,
        main_dtype(source.checkpoint.specs),
        calibration_ids,
        calibration_dtype(device),
        evaluation_ids,
        recipe,
    )
    if memory.peak_bytes > machine_bytes():
        notes.append("The expected peak is more than this machine's memory.")
    return Plan(options, recipe, source, skeleton, calibration, survey, evaluation, device, memory, notes, *schemes)


def make_bare_plan(source: Source, recipe: Recipe, options: QuantizeOptions, device: torch.device) -> Plan:
    """For one weights file, with no model to run."""
    cause = f"{source.name} is a bare weights file, with no model to run"
    if recipe.needs_data or options.max_kl is not None or options.eval or options.has_budget:
        raise InputError(
            f"{cause} on text. Give the model's folder, or a data-free --method with no gate, text or budget."
        )
    if options.format not in ("auto", Native.name):
        raise InputError(f"{cause}, so no stock loader could open the result. Use --format auto.")
    specs = source.checkpoint.specs
    outline = bare_outline(guess_layers(specs, "embedding" if recipe.layers == ["embedding"] else "linear"), specs)
    schemes = _schemes(source, outline, recipe, Native.name)
    return Plan(options, recipe, source, outline, None, None, None, device, bare_footprint(specs), [], *schemes)


def _schemes(
    source: Source, outline: Outline, recipe: Recipe, wanted: str
) -> tuple[Layout, dict[str, Format], dict[str, str], list[str]]:
    """The layout, the layers' formats, why the others stay float, and notes on all that."""
    barred, model_type = {}, ""
    if isinstance(outline, Skeleton):
        barred, model_type = _barred_layers(outline), outline.model.config.model_type
    assignment = assign(outline.layers, recipe, outline.stored, barred, fuse=not source.is_bare)
    layout, notes = choose_layout(wanted, outline.layers, assignment, main_dtype(source.checkpoint.specs), model_type)
    formats = {name: layout.stored(number) for name, number in assignment.formats.items()}
    return layout, formats, assignment.reasons, [*assignment.notes, *notes, *layout.cautions(formats)]


def _barred_layers(skeleton: Skeleton) -> dict[str, str]:
    in_fp32 = skeleton.model._keep_in_fp32_modules or ()
    tied = {key for pair in skeleton.model.all_tied_weights_keys.items() for key in pair}
    outer, barred = set(skeleton.outer_keys), {}
    for name, layer in skeleton.layers.items():
        if layer.kind == "linear" and layer.weight_key in outer:
            barred[name] = "outside the decoder's blocks"
        elif layer.kind == "head" and layer.weight_key in tied:
            barred[name] = "tied to the embedding"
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
