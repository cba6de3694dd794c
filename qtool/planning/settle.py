"""A plan, amended by what only the weights can tell."""

from dataclasses import replace

import torch

from qtool.model.streamable import runs_in, streamable
from qtool.planning.plan import Plan, make_plan


def with_ties_compared(plan: Plan) -> Plan:
    model = plan.model
    model.source.fetch_weights()
    read = model.checkpoint.read
    if any(not torch.equal(read(one), read(other)) for one, other in model.outline.duplicates.items()):
        plan = make_plan(model.source, plan.recipe, plan.options, plan.execution.device, compare_ties=True)
        plan.notes.append("The config ties the head to the embedding, but their tensors differ. Both are kept.")
    return plan


def settled(plan: Plan) -> Plan:
    plan = with_ties_compared(plan)
    model, execution = plan.model, plan.execution
    inputs = plan.data.calibration or plan.data.survey or plan.data.evaluation
    if inputs is None:
        return plan
    skeleton = streamable(model.outline.skeleton, model.weights, inputs.probe, execution.device)
    narrow = execution.calibration_dtype
    risky = plan.data.calibration and narrow != torch.float32
    if risky and not runs_in(narrow, skeleton, model.weights, inputs.batches[-1], execution.device):
        execution = replace(execution, calibration_dtype=torch.float32)
    if skeleton.blocks != model.outline.blocks:
        execution = replace(execution, memory=replace(execution.memory, spills=False))
        plan.notes.append("This model's blocks cannot run apart, so all of them were held in memory at once.")
    model = replace(model, outline=skeleton)
    manifests = [replace(manifest, model=model) for manifest in plan.manifests]
    return replace(plan, model=model, manifests=manifests, execution=execution)
