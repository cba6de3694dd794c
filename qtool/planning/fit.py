"""Estimates the memory that the quantized model needs for inference."""

import math
from bisect import bisect_right
from dataclasses import dataclass

from qtool.common.errors import InputError
from qtool.common.loader_titles import loader_title
from qtool.model.structure.running_shape import RunningShape, running_shape
from qtool.model.structure.skeleton import Skeleton
from qtool.outputs.runners import Runner
from qtool.planning.manifest import Manifest
from qtool.schema.options import QuantizeOptions
from qtool.schema.report import Fit
from qtool.storage.checkpoint import main_dtype

USUAL_CONTEXT = 8192
_SPARE = 0.02  # a share of the total, for alignment and fragmentation
_SHORTEST_CONTEXT = 256


@dataclass(frozen=True)
class Running:
    """The memory model for running one sequence in the output format's main loader."""

    runner: Runner
    shape: RunningShape
    context: int
    max_positions: int | None

    @classmethod
    def of(cls, manifest: Manifest, options: QuantizeOptions) -> "Running | None":
        """Returns the memory model of a planned output, or None for a model that does not continue text."""
        skeleton = manifest.model.outline
        if not (isinstance(skeleton, Skeleton) and skeleton.continues_text):
            return None
        runner = manifest.layout.runner(skeleton, manifest.formats, main_dtype(manifest.model.checkpoint.specs))
        usual = min(filter(None, (USUAL_CONTEXT, skeleton.max_positions, runner.longest_context)))
        return cls(runner, running_shape(skeleton), options.context or usual, skeleton.max_positions)

    def fit(self, manifest: Manifest, weights: int) -> Fit:
        """Returns the memory for inference, in parts. `weights` is the size of all files that the model needs."""
        cache = self.runner.cache_bytes(self.shape, self.context)
        total = self.total_bytes(weights, self.context)
        return Fit(
            loader=self.runner.name,
            context=self.context,
            weights_bytes=weights,
            cache_bytes=cache,
            overhead_bytes=total - weights - cache,
            total_bytes=total,
            experts_bytes=manifest.experts_bytes or None,
        )

    def total_bytes(self, weights: int, context: int) -> int:
        return math.ceil((weights + self._beside_the_weights(context)) * (1 + _SPARE))

    def room_for_weights(self, memory: int) -> int:
        return math.floor((memory - 1) / (1 + _SPARE)) - self._beside_the_weights(self.context)

    def refusal(self, memory: int, least_weights: int) -> InputError:
        """Returns the error for a model that cannot fit, with the longest context that would, and the least memory."""
        limit = min(self.context - 1, self.max_positions or self.context)
        contexts = list(range(_SHORTEST_CONTEXT, limit, _SHORTEST_CONTEXT))
        contexts += [limit] if limit == self.max_positions else []
        fitting = bisect_right(contexts, memory, key=lambda context: self.total_bytes(least_weights, context))
        shorter = f"The longest context that fits is --context {contexts[fitting - 1]}" if fitting else ""
        beyond = f" The model takes at most {limit} tokens." if limit == self.max_positions else ""
        least = math.ceil(self.total_bytes(least_weights, self.context) / 1e6)
        loader = loader_title(self.runner.name)
        return InputError(
            f"Nothing fits in {memory / 1e6:,.0f} MB with a context of {self.context}. In {loader}, the "
            f"smallest weights take {least_weights / 1e6:,.0f} MB, and the cache and the buffers "
            f"{self._beside_the_weights(self.context) / 1e6:,.0f} MB. The least memory for this context is "
            f"--fit {least}MB. {shorter or 'No context is short enough for this memory'}.{beyond}"
        )

    def _beside_the_weights(self, context: int) -> int:
        return self.runner.cache_bytes(self.shape, context) + self.runner.overhead_bytes(self.shape, context)


def context_notes(manifest: Manifest, options: QuantizeOptions) -> list[str]:
    skeleton = manifest.model.outline
    if not (options.context or options.fit):
        return []
    if not (isinstance(skeleton, Skeleton) and skeleton.continues_text):
        raise InputError("--fit and --context are for language models that continue text. Drop them.")
    notes = ["The memory to run it counts the tower's weights, but not the work on an image."] * skeleton.sees_images
    if (longest := skeleton.max_positions) and (options.context or 0) > longest:
        notes.append(f"The model's config gives it {longest} positions, so a loader may refuse or cut this context.")
    return notes
