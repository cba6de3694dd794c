"""A plan, amended by what only the weights can tell."""

from dataclasses import replace

import torch

from qtool.model.skeleton import Skeleton
from qtool.model.streamable import runs_in, streamable
from qtool.planning.plan import Plan, make_plan


def with_ties_compared(plan: Plan) -> Plan:
    plan.source.fetch_weights()
    checkpoint, pairs = plan.checkpoint, plan.outline.duplicates.items()
    if any(not torch.equal(checkpoint.read(one), checkpoint.read(other)) for one, other in pairs):
        plan = make_plan(plan.source, plan.recipe, plan.options, plan.device, compare_ties=True)
        plan.notes.append("The config ties the head to the embedding, but their tensors differ. Both are kept.")
    return plan


def settled(plan: Plan) -> Plan:
    plan = with_ties_compared(plan)
    inputs, planned = plan.calibration or plan.survey or plan.evaluation, plan.outline
    if inputs and isinstance(planned, Skeleton):
        weights, narrow = planned.weights_in(plan.checkpoint), plan.calibration_dtype
        skeleton = streamable(planned, weights, inputs.probe, plan.device)
        plan = replace(plan, outline=skeleton)
        risky = plan.calibration and narrow != torch.float32
        if risky and not runs_in(narrow, skeleton, weights, inputs.batches[-1], plan.device):
            plan = replace(plan, calibration_dtype=torch.float32)
        if skeleton.blocks != planned.blocks:
            plan = replace(plan, memory=replace(plan.memory, spills=False))
            plan.notes.append("This model's blocks cannot run apart, so all of them were held in memory at once.")
    return plan
