"""Estimates how long a run takes on this machine's CPU, by timing its own stages on one small layer."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from timeit import repeat, timeit

import torch
from torch import nn

from qtool.common.devices import calibration_dtype, resolve_device
from qtool.methods.cholesky import LEAST_DAMPING, factorize
from qtool.methods.distillation.training import STEP_TOKENS
from qtool.methods.in_memory import round_module
from qtool.methods.log import Log
from qtool.methods.low_rank import MAX_RANK
from qtool.methods.stack import Stack
from qtool.methods.statistics.statistics import Statistics
from qtool.model.block import Call
from qtool.model.layers import commonest, find_layers
from qtool.model.plain import as_block
from qtool.model.structure.running_shape import experts_per_token, running_shape
from qtool.model.structure.sizes import Sizes, is_sketched
from qtool.model.structure.skeleton import Skeleton
from qtool.numeric.products import linear
from qtool.planning.measuring import gradient_windows, hessian_windows
from qtool.planning.plan import Plan
from qtool.schema.options import DEFAULT_METHOD
from qtool.schema.recipe import Recipe, read_recipe, shipped_recipe

_MAIN_METHODS = ("fast", DEFAULT_METHOD, "best")
_WIDTH = 512
_TALL_ROWS = 4096
_BATCH_TOKENS = 1024
_FURTHER_BATCHES = 4
_FACTORIZATIONS = 2  # for each Hessian, with its solves. They count only in wide layers
SETUP_SECONDS = 2.5
_SKETCH_OVER_PRODUCTS = 1.25
_MODEL_OVER_PRODUCTS = 2  # the time of a model's forward pass, over that of its matrix products alone


def expected_seconds(plan: Plan) -> float | None:
    """Estimates a run's seconds after planning. Returns None for a GPU, for tasks, or without a language model."""
    skeleton = plan.model.outline
    asked = plan.execution.device
    device = resolve_device("auto") if asked.type == "meta" else asked
    if device.type != "cpu" or not (isinstance(skeleton, Skeleton) and skeleton.continues_text) or plan.options.tasks:
        return None
    dtype = calibration_dtype(device)
    models = len(plan.manifests)
    sizes = Sizes.of(skeleton, dtype)
    blocks = len(skeleton.blocks)
    # `sizes.layers` has one expert for all, and a token goes through a few.
    chosen = experts_per_token(skeleton.model.config) or 1
    active = blocks * sum(layer.rows * layer.columns * (chosen if layer.expert else 1) for layer in sizes.layers)
    timings = _Timings(plan, dtype)
    seconds = SETUP_SECONDS + models * timings.for_each_weight * plan.manifest.packed_weights
    if plan.data.calibration:
        passes = 1 if plan.pipeline.uses_model_statistics else models
        seconds += passes * timings.for_each_weight_and_token * active * sum(plan.data.calibration.positions)
    if plan.pipeline.compensates:
        layers = (skeleton.layers[name] for name in plan.manifest.formats)
        tokens = sum(plan.data.calibration.positions) if plan.data.calibration else 0
        widths = [each.columns for each in layers if each.expert or not is_sketched(each.columns, each.rows, tokens)]
        seconds += timings.for_each_cubed_column * sum(width**3 for width in widths if width > 2 * _WIDTH)
    in_whole_passes = _tokens_in_whole_passes(plan)
    products = (active + sizes.embedding_weights) * in_whole_passes
    if plan.data.suite:  # attention counts only in the long-context check
        pairs = sum(len(script.ids) ** 2 for script in plan.data.suite.scripts)
        products += (1 + models) * pairs * len(running_shape(skeleton).attention) * sizes.hidden_size
    return seconds + _MODEL_OVER_PRODUCTS * timings.forward * products


def seconds_by_method(plan: Plan) -> dict[str, float]:
    """Estimates the same job's seconds with each main method. Empty if the plan does not calibrate on text."""
    inputs = plan.data.calibration
    if not inputs or plan.data.own_windows > len(inputs.ids) - 1 or not plan.model.outline.continues_text:
        return {}
    given = inputs.ids[: len(inputs.ids) - plan.data.own_windows]
    estimates = {}
    for method in _MAIN_METHODS:
        formats = plan.recipe.model_dump(include={"layers", "scheme", "rules", "skip", "kv_cache"})
        recipe = Recipe.model_validate(read_recipe(shipped_recipe(method)).model_dump() | formats)
        own_windows = math.ceil(recipe.own_text * (len(given) - inputs.general_windows))
        windows = inputs.with_ids(torch.cat([given, given[:1].expand(own_windows, -1)]))
        data = replace(plan.data, calibration=windows, own_windows=own_windows)
        if (seconds := expected_seconds(replace(plan, recipe=recipe, data=data))) is not None:
            estimates[method] = seconds
    return estimates


def _tokens_in_whole_passes(plan: Plan) -> float:
    """Counts the tokens that pass through the whole model outside the block loop. One with gradients counts as four."""
    data = plan.data
    recipe = plan.running_recipe
    tokens = 0.0
    if inputs := data.measured:
        steps = 1 if plan.options.time_limit else recipe.distillation_steps
        tokens += 4 * gradient_windows(recipe, data, inputs).numel()
        tokens += 4 * (data.own_windows * inputs.length + steps * max(STEP_TOKENS, inputs.length))
        tokens += hessian_windows(inputs).numel() if data.sensitivity_data and plan.pipeline.compensates else 0
    if data.suite:
        scored = sum((data.first_look or data.suite.inputs).positions)
        followed = sum(len(script.ids) for script in data.suite.scripts)
        tokens += (1 + len(plan.manifests)) * (scored + followed)
    return tokens


class _Timings:
    """Times the recipe on a random square layer behind a norm. Like a block, it has as many weights as its Hessian."""

    def __init__(self, plan: Plan, dtype: torch.dtype) -> None:
        with torch.random.fork_rng([]):
            module = nn.Sequential(nn.RMSNorm(_WIDTH), nn.Linear(_WIDTH, _WIDTH, bias=False)).to(dtype)
            batch = Call((torch.randn(1, _BATCH_TOKENS, _WIDTH, dtype=dtype),))
        layers = find_layers(module)
        block = as_block(module)
        formats = {"1": commonest(plan.manifest.formats, plan.model.outline.layers)}

        def rounding(batches: int) -> None:
            round_module(plan.pipeline, block, layers, formats, [batch] * batches if plan.data.calibration else [], 0)

        self.forward = _least_seconds(partial(block.run, batch)) / _WIDTH**2 / _BATCH_TOKENS
        if plan.pipeline.uses_model_statistics:
            # Its fixed costs would swamp a square layer, and its one pass costs little more than the model's own.
            stack = Stack(["1"], batch.args[0].repeat(1, _TALL_ROWS // _BATCH_TOKENS, 1), [formats["1"]])
            statistics = Statistics(_BATCH_TOKENS, torch.full((_WIDTH,), 2.0 * MAX_RANK), stack.matrix(0)[:MAX_RANK].T)
            seconds = _least_seconds(partial(plan.pipeline.rounding.round, [stack], [statistics], Log()))
            self.for_each_weight = seconds / stack.weights.numel()
            multiplying = _least_seconds(partial(linear, batch.args[0], stack.weights[0]))
            self.for_each_weight_and_token = _SKETCH_OVER_PRODUCTS * multiplying / stack.weights.numel() / _BATCH_TOKENS
        else:
            one = _least_seconds(partial(rounding, 1))
            more = timeit(partial(rounding, 1 + _FURTHER_BATCHES), number=1)
            for_a_batch = max(0, more - one) / _FURTHER_BATCHES
            self.for_each_weight = max(0, one - for_a_batch) / _WIDTH**2
            self.for_each_weight_and_token = for_a_batch / _WIDTH**2 / _BATCH_TOKENS
        factorizing = _least_seconds(partial(factorize, torch.eye(3 * _WIDTH), LEAST_DAMPING))
        self.for_each_cubed_column = _FACTORIZATIONS * factorizing / (3 * _WIDTH) ** 3


def _least_seconds(work: Callable[[], object]) -> float:
    """Returns the faster time of two runs, since the first loads the kernels."""
    return min(repeat(work, number=1, repeat=2))
