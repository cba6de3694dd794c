"""Updates a plan with what only the weights can tell, such as whether tied tensors are equal."""

from dataclasses import replace

import torch

from qtool.common.errors import InputError
from qtool.inputs.own_text import Author, CannotWrite
from qtool.model.streaming.halving import shortest_piece
from qtool.model.streaming.streamable import has_plain_outputs, runs_in, streamable
from qtool.model.structure.skeleton import Skeleton
from qtool.planning.plan import Plan, make_plan


def with_ties_compared(plan: Plan) -> Plan:
    model = plan.model
    read = model.checkpoint.read
    if any(not torch.equal(read(one), read(other)) for one, other in model.outline.duplicates.items()):
        plan = make_plan(model.source, plan.recipe, plan.options, plan.execution.device, compare_ties=True)
        plan.notes.append("The config ties the head to the embedding, but their tensors differ. Both are kept.")
    return plan


def settled(plan: Plan) -> Plan:
    plan = with_ties_compared(plan)
    model = plan.model
    execution = plan.execution
    inputs = plan.data.measured or plan.data.evaluation
    if not (inputs and isinstance(model.outline, Skeleton)):
        return plan
    skeleton = streamable(model.outline, model.weights, inputs.probe, execution.device)
    narrow = execution.calibration_dtype
    risky = plan.data.measured and narrow != torch.float32
    sample = shortest_piece(inputs.batches[-1])  # so that a device that is short of memory gets to the blocks
    if risky and not runs_in(narrow, skeleton, model.weights, sample, execution.device):
        execution = replace(execution, calibration_dtype=torch.float32)
    runs_apart = skeleton.blocks == model.outline.blocks
    if not (runs_apart and has_plain_outputs(skeleton, model.weights, inputs.probe, execution.device)):
        execution = replace(execution, memory=replace(execution.memory, spills=False, fits_in_files=False))
    if not runs_apart:
        plan.notes.append("This model's blocks cannot run apart, so all of them were held in memory at once.")
    model = replace(model, outline=skeleton)
    manifests = [replace(manifest, model=model) for manifest in plan.manifests]
    return replace(plan, model=model, manifests=manifests, execution=execution)


def with_own_text(plan: Plan) -> Plan:
    """Returns the plan with calibration windows that the model generates, spread evenly among the others."""
    data = plan.data
    model = plan.model
    execution = plan.execution
    planned = data.measured
    if not (planned and data.own_windows and isinstance(model.outline, Skeleton)):
        return plan
    given = planned.ids[: -data.own_windows]
    facts = model.source.folder, model.source.identity, execution.device, execution.calibration_dtype, plan.options.seed
    try:
        own = Author(model.outline, model.weights, *facts).windows(data.own_windows, given.shape[1])
    except CannotWrite as error:
        if not len(given):
            raise InputError(f"{error} Give --calib a file of text.") from error
        own = given[:0]
        plan.notes.append(f"{error} It wrote no text of its own, and only the given text was used.")
    positions = torch.cat([torch.arange(len(part)) / max(1, len(part)) for part in (given, own)])
    inputs = planned.with_ids(torch.cat([given, own])[positions.argsort(stable=True)])
    data = replace(data, calibration=data.calibration and inputs, sensitivity_data=data.sensitivity_data and inputs)
    return replace(plan, data=data)
