"""The plan of a whole job on a checkpoint."""

import hashlib
import json
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from qtool.common.devices import calibration_dtype, resolve_device
from qtool.common.errors import InputError
from qtool.inputs.feeder import Feeder
from qtool.methods.pipeline import Pipeline
from qtool.model.float_parts import notes_on_float_tensors
from qtool.planning.choose_layout import OWN_LAYOUT
from qtool.planning.data import Data, plan_data
from qtool.planning.float_model import FloatModel
from qtool.planning.manifest import Manifest, plan_manifest
from qtool.planning.memory import Footprint, bare_footprint, footprint
from qtool.schema.options import QuantizeOptions
from qtool.schema.recipe import Recipe
from qtool.storage.source import Source, open_source
from qtool.version import VERSION


@dataclass(frozen=True)
class Execution:
    device: torch.device
    calibration_dtype: torch.dtype
    memory: Footprint


@dataclass(frozen=True)
class Plan:
    options: QuantizeOptions
    recipe: Recipe
    model: FloatModel
    manifest: Manifest
    data: Data
    execution: Execution
    notes: list[str]

    def with_recipe(self, recipe: Recipe) -> "Plan":
        """For a recipe that differs only in its schemes and the layers that they apply to."""
        return replace(self, recipe=recipe, manifest=plan_manifest(self.model, recipe, self.options))

    def calibrating_in(self, dtype: torch.dtype) -> "Plan":
        return replace(self, execution=replace(self.execution, calibration_dtype=dtype))

    @property
    def pipeline(self) -> Pipeline:
        return Pipeline.of(self.recipe)

    @property
    def output(self) -> Path:
        return self.options.output.resolve()

    @property
    def max_kl(self) -> float:
        return self.recipe.max_kl if self.options.max_kl is None else self.options.max_kl

    @property
    def fingerprint(self) -> str:
        return self.fingerprint_on(self.execution.device.type)

    def fingerprint_on(self, device_type: str) -> str:
        options, data = self.options, self.data
        texts = [windows and windows.digest for windows in (data.calibration, data.survey, data.evaluation)]
        recipe = self.recipe.model_dump(exclude=None if self.recipe.refinements else {"refinements"})
        settings = [recipe, self.manifest.layout.name, self.max_kl, options.seed, device_type]
        settings += [options.no_eval, options.bits, options.max_size, options.shard_size]
        settings += [options.trust_remote_code, options.gguf_type]
        return hashlib.sha256(json.dumps([VERSION, self.model.source.identity, settings, texts]).encode()).hexdigest()


def plan_job(name: str | Path, options: QuantizeOptions) -> Plan:
    recipe, device = options.resolved_recipe(), resolve_device(options.device)
    return make_plan(open_source(name, options.revision), recipe, options, device)


def make_plan(
    source: Source, recipe: Recipe, options: QuantizeOptions, device: torch.device, *, compare_ties: bool = False
) -> Plan:
    pipeline, compute = Pipeline.of(recipe), calibration_dtype(device)
    if source.is_bare:
        _check_bare_job(source, options, calibrates=pipeline.needs_data)
    model = FloatModel.of(source, recipe, trusted=options.trust_remote_code, compare_ties=compare_ties)
    manifest = plan_manifest(model, recipe, options)
    if source.is_bare:
        data, memory, notes = Data(), bare_footprint(model.checkpoint.specs), []
    else:
        skeleton = model.outline.skeleton
        data = plan_data(Feeder(source.folder, skeleton, options.text_column), options, calibrates=pipeline.needs_data)
        memory = footprint(model, pipeline, data, compute)
        notes = [*notes_on_float_tensors(skeleton), *source.notes, *data.notes]
    return Plan(options, recipe, model, manifest, data, Execution(device, compute, memory), notes)


def _check_bare_job(source: Source, options: QuantizeOptions, *, calibrates: bool) -> None:
    cause = f"{source.name} is a bare weights file, with no model to run"
    if calibrates or options.max_kl is not None or options.eval or options.has_budget:
        raise InputError(
            f"{cause} on text. Give the model's folder, or a data-free --method with no gate, text or budget."
        )
    if options.layout_name not in ("auto", OWN_LAYOUT):
        raise InputError(f"{cause}, so no stock loader could open the result. Use --format auto.")
