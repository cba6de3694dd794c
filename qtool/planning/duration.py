"""The time that a run is expected to take on this machine's CPU."""

import time

import torch

from qtool.common.devices import calibration_dtype, resolve_device
from qtool.evaluation.replies import REPLY_TOKENS
from qtool.methods.distillation import STEP_TOKENS
from qtool.methods.guide import guided_length
from qtool.model.effort import Effort, Workload
from qtool.model.sizes import Sizes
from qtool.numeric.products import linear
from qtool.planning.budget import MEASURED_TOKENS
from qtool.planning.memory import running_sizes
from qtool.planning.plan import Plan
from qtool.storage.checkpoint import main_dtype

SETUP_SECONDS = 2.5
"""Loading the kernels, and writing the report."""
_SHARE_OF_THE_BEST_RATE = 0.55
"""That whole runs keep up, as fitted to those in docs/performance.md."""
# As `Effort` counts them.
_TO_LOAD, _TO_WRITE = 60, 260
"""For each weight."""
_PER_LOGIT = 1500
_PASSES_FOR_OWN_TEXT = 4
_TOKENS_A_REPLY_STEP = 40
"""Generating is bound by memory: a step takes as long as so many tokens would."""
_TIMED_SHAPE, _TIMINGS = (1024, 1024), 6


def expected_seconds(plan: Plan) -> float | None:
    """From the end of planning. None for what the estimate does not know: GPUs, experts, tasks and other models."""
    outline, asked = plan.model.outline, plan.execution.device
    device = resolve_device("auto") if asked.type == "meta" else asked
    has_experts = any(layer.expert for layer in outline.layers.values())
    if device.type != "cpu" or not outline.continues_text or has_experts or plan.options.tasks:
        return None
    narrow, exact = _product_rate(calibration_dtype(device)), _product_rate(torch.float32)

    def seconds(effort: Effort) -> float:
        return (effort.in_compute_dtype / narrow + effort.in_fp32 / exact) / _SHARE_OF_THE_BEST_RATE

    model = _WholeModel(plan)
    rounding, distilling = seconds(model.measuring() + model.rounding()), seconds(model.distilling())
    if plan.options.time_limit:
        distilling = min(distilling, max(0, plan.options.time_limit - rounding))
    return SETUP_SECONDS + rounding + distilling + seconds(model.evaluating())


class _WholeModel:
    def __init__(self, plan: Plan) -> None:
        outline, data = plan.model.outline, plan.data
        sizes = Sizes.of(outline, main_dtype(plan.model.checkpoint.specs))
        if inputs := data.calibration or data.survey or data.evaluation:
            sizes = running_sizes(sizes, inputs, plan.execution.calibration_dtype)
        self._plan, self._sizes, self._blocks = plan, sizes, len(outline.blocks)
        least_bits = min((format.bits for format in plan.manifest.formats.values()), default=16)
        self._block = Workload(sizes, plan.manifest.scope.fused, least_bits)
        self._weights, self._models = self._blocks * sizes.block_weights + sizes.table_weights, len(plan.manifests)

    def rounding(self) -> Effort:
        plan, sizes = self._plan, self._sizes
        stages = plan.pipeline.effort(self._block, self._models, has_data=plan.data.calibration is not None)
        effort = self._blocks * stages + self._models * self._for_each_weight(_TO_WRITE)
        if plan.data.calibration or plan.data.survey or plan.data.evaluation:  # the checks of the blocks
            effort += 4 * self._for_each_weight(_TO_LOAD)
        if plan.data.calibration:
            effort += self._through_the_blocks(sizes.window_tokens)
        if plan.data.calibration and plan.recipe.is_guided:
            length = guided_length(plan.recipe.guide_windows, plan.data.calibration.count, sizes.window_tokens)
            guided = min(plan.recipe.guide_windows * length, sizes.total_tokens)
            effort += 3.5 * self._through_the_blocks(guided) + 2 * self._through_the_head(guided)
        own = plan.data.own_windows * sizes.window_tokens
        return effort + _PASSES_FOR_OWN_TEXT * (self._through_the_blocks(own) + self._through_the_head(own))

    def measuring(self) -> Effort:
        """For a size budget. Each part goes through the blocks that follow it."""
        if not self._plan.data.survey:
            return Effort()
        parts = self._blocks * len(self._block.input_widths)
        each = 0.5 * self._through_the_blocks(MEASURED_TOKENS) + self._through_the_head(MEASURED_TOKENS)
        return parts * each.all_in_fp32()

    def distilling(self) -> Effort:
        """If it takes every step."""
        steps = self._plan.recipe.distillation_steps if self._plan.distils else 0
        tokens = max(STEP_TOKENS, self._sizes.window_tokens)
        step = 5 * self._through_the_blocks(tokens) + 3 * self._through_the_head(tokens)
        return steps * self._models * (step + 10 * self._for_each_weight(_TO_LOAD))

    def evaluating(self) -> Effort:
        """If its first few windows settle the grade."""
        data = self._plan.data
        if not data.exam:
            return Effort()
        positions = (data.first_look or data.exam.inputs).positions
        tokens = sum(positions) + (REPLY_TOKENS * _TOKENS_A_REPLY_STEP if data.exam.prompts else 0)
        each = self._through_the_blocks(tokens + positions[0]) + self._through_the_head(tokens)
        return (1 + self._models) * (each.all_in_fp32() + 2 * self._for_each_weight(_TO_LOAD))

    def _through_the_blocks(self, tokens: int) -> Effort:
        return self._blocks * self._block.forward(tokens)

    def _through_the_head(self, tokens: int) -> Effort:
        vocabulary = self._plan.model.outline.skeleton.vocabulary
        return tokens * Effort(2 * self._sizes.table_weights, _PER_LOGIT * vocabulary)

    def _for_each_weight(self, cost: float) -> Effort:
        return Effort(in_fp32=cost * self._weights)


def _product_rate(dtype: torch.dtype) -> float:
    """In FLOP a second, at the best of a few tries."""
    square, seconds = torch.ones(_TIMED_SHAPE, dtype=dtype), []
    for _ in range(_TIMINGS):
        started = time.perf_counter()
        linear(square, square)
        seconds.append(time.perf_counter() - started)
    return 2 * len(square) ** 3 / min(seconds)
