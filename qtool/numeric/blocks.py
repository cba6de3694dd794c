"""ggml's block formats: short groups of evenly spaced levels, with fp16 scales.

In the K-quants a group's scale is a small integer times an fp16 step, which a super-block of 256 weights shares.
"""

from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from qtool.numeric import counts, ranges
from qtool.numeric.format import SMALLEST_NORMAL, Format, Grid, Quantized, ungrouped
from qtool.numeric.kernels import fusing
from qtool.numeric.scale_search import ScaleLimits, ScaleSearch

SUPERBLOCK = 256
_CLIPS = (0.0, -0.3, 0.3, 0.6, 0.9, 1.2, 1.6, 2.0)
_MARGINS = tuple((below, above) for below in (-0.3, 0.0, 0.35) for above in (-0.3, 0.0, 0.35) if below or above)
"""The clipping candidates for a group's range, as the steps cut from its low end and from its high end."""
_SIGNED_MOVES = tuple((scale, 0) for scale in sorted(range(-7, 25), key=abs))
_OFFSET_MOVES = tuple(product(sorted(range(-7, 9), key=abs), sorted(range(-4, 5), key=abs)))
"""The (scale, minimum) changes tried on a K-quant's integers, zero first. Without data they gain too little."""
_SIGNED_CANDIDATES = tuple(product(range(-9, 7), (1, -1)))
_FINE_SIGNED_CANDIDATES = tuple(product(range(-10, 18), (1, -1)))
_OFFSET_CANDIDATES = tuple(product(range(-7, 5), range(-3, 4)))
_COARSE_OFFSET_CANDIDATES = tuple(product(range(-4, 3), range(-3, 4)))
"""The moves that GPTQ tries from a group's full range: one of its scale, with a sign or with one of its minimum."""
_SCALE_MOVE = 0.02
"""The relative size of one move of a scale, for a format with 16 levels."""
_MINIMUM_MOVE = 0.15
"""The size of one move of a minimum, in quantization steps."""
_HEADROOM = 1.1
"""Room above a super-block's largest scale, since GPTQ moves weights. At 2 bits, finer steps gain more."""
_LEAST_FLOAT_STEP = 2.0**-50
_MOST_FLOAT_COUNT = 2.0**60


@dataclass(frozen=True, kw_only=True)
class Blocks(Format):
    """The base of ggml's block formats. All their parameters are held in fp16, even the integer sub-block scales."""

    top: int
    most_steps: int = 0
    """The largest integer sub-block scale of a K-quant, or 0 if each group has its own fp16 scale."""
    scale_dtype: torch.dtype = torch.float16

    own_layout = "gguf"

    @property
    def block_width(self) -> int:
        """Returns the ggml block size, which a row's length must be a multiple of."""
        return SUPERBLOCK if self.most_steps else self.group_width(SUPERBLOCK)

    @property
    def sorted_levels(self) -> Tensor:
        return torch.arange(self.top + 1, dtype=torch.float32)

    def part_shape(self, part: str, rows: int, columns: int) -> tuple[int, int]:
        shared = part in ("scales", "minimums")
        return (rows, columns // self.block_width) if shared else self.grid_shape(rows, columns)

    def encode(self, weight: Tensor, grid: Grid) -> Tensor:
        codes = self._nearest(self.grouped(weight), *self.scales_and_offsets(grid, len(weight)))
        return ungrouped(codes.to(torch.uint8), weight.shape[1])

    def decode(self, codes: Tensor, grid: Grid) -> Tensor:
        scales, offsets = self.scales_and_offsets(grid, len(codes))
        return ungrouped(self.grouped(codes).float().mul_(scales[..., None]).add_(offsets[..., None]), codes.shape[1])

    def _nearest(self, groups: Tensor, scales: Tensor, offsets: Tensor) -> Tensor:
        steps = (groups - offsets[..., None]).div_(scales.clamp(min=SMALLEST_NORMAL)[..., None])
        return steps.round_().clamp_(0, self.top)

    def _weighting(self, weight: Tensor, importance: Tensor | None) -> Tensor:
        """Returns the importance of each column as [groups, width], normalized to sum to one in each group."""
        given = self.grouped(torch.ones_like(weight[:1]) if importance is None else importance[None])[0]
        shares = given / given.amax(-1, keepdim=True).clamp(min=SMALLEST_NORMAL) + 1e-6
        return shares / shares.sum(-1, keepdim=True)

    def _stored(self, values: Tensor, part: str, steps: str, *, least: int) -> Grid:
        """Quantizes non-negative per-group scales or minimums to fp16, or to integers times a super-block step."""
        if not self.most_steps:
            return {part: self.stored_scales(values)}
        shared = values.unflatten(1, (-1, SUPERBLOCK // self.group_width(SUPERBLOCK)))
        step = self.stored_scales(shared.amax(-1) / self.most_steps)
        taken = (shared / step.float()[..., None]).round_().clamp_(least, self.most_steps)
        return {part: step, steps: taken.flatten(1).half()}

    def _counts_and_steps(self, grid: Grid, part: str, steps: str) -> tuple[Tensor, Tensor]:
        return grid[steps].float(), grid[part].float().repeat_interleave(SUPERBLOCK // self.group_width(SUPERBLOCK), 1)

    def _by_group(self, grid: Grid, part: str, steps: str) -> Tensor:
        return torch.mul(*self._counts_and_steps(grid, part, steps)) if self.most_steps else grid[part].float()

    @property
    def _scale_limits(self) -> ScaleLimits:
        pace = _SCALE_MOVE * min(2, 16 / (self.top + 1))
        if self.most_steps:
            return ScaleLimits(float(self.most_steps), 1.0, pace)
        stored = torch.finfo(self.scale_dtype)
        splitter = stored.eps / torch.finfo(torch.float32).eps
        most_count = min(stored.max / self._float_step, _MOST_FLOAT_COUNT)
        return ScaleLimits(most_count, splitter + (splitter > 1), pace)

    @property
    def _float_step(self) -> float:
        """A step of which the float scales that matter are whole multiples."""
        return max(self.scale_limits[0], _LEAST_FLOAT_STEP)

    def _steps_for(self, values: Tensor) -> Tensor:
        """Returns the step that each group's scale or minimum counts in, given about how large those will be."""
        if not self.most_steps:
            return torch.full_like(values, self._float_step)
        shared = values.unflatten(1, (-1, SUPERBLOCK // self.group_width(SUPERBLOCK)))
        headroom = _HEADROOM if self.bits > 2 else 1
        step = self.stored_scales(shared.amax(-1, keepdim=True) * (headroom / self.most_steps))
        return step.float().expand_as(shared).flatten(1)

    def _counted(self, values: Tensor, step: Tensor, part: str, steps: str) -> Grid:
        """Returns the stored form of per-group scales or minimums that are whole multiples of their step."""
        if not self.most_steps:
            return {part: values.to(self.scale_dtype)}
        return {
            part: step[:, :: SUPERBLOCK // self.group_width(SUPERBLOCK)].to(
                torch.float16, memory_format=torch.contiguous_format
            ),
            steps: (values / step).round_().half(),
        }


@dataclass(frozen=True, kw_only=True)
class SignedBlocks(Blocks):
    """A symmetric ggml format, such as Q4_0 or Q6_K: w = (q - middle) * d. The sign of d picks the longer side.

    Codes here rise with the weight. Where the sign is negative, the file's q counts down from the top.
    """

    @property
    def middle(self) -> int:
        return (self.top + 1) // 2

    @property
    def grid_parts(self) -> tuple[str, ...]:
        return ("scales", "signs", "steps") if self.most_steps else ("scales", "signs")

    def fit(self, weight: Tensor, importance: Tensor | None = None) -> Grid:
        groups = self.grouped(weight)
        signs = torch.where(groups.amax(-1) > -groups.amin(-1), -1.0, 1.0)
        shrinks = tuple(self.top / (self.top + clip) for clip in _CLIPS)
        space = ranges.Space(self.top, True, shrinks, self.scale_dtype, *self.scale_limits)
        signed = groups * signs[..., None]
        weighting = self._weighting(weight, importance)
        scales, _ = ranges.search(signed, weighting, space)
        grid = self._stored(scales, "scales", "steps", least=1) | {"signs": signs.half()}
        if self.most_steps:
            no_minimum = torch.zeros_like(scales)
            limits = counts.Limits(self.top, self.middle, self.most_steps)
            start = counts.Start(*self._counts_and_steps(grid, "scales", "steps"), no_minimum, no_minimum)
            grid["steps"] = counts.search(signed, weighting, start, _SIGNED_MOVES, limits)[0].half()
        return grid

    def scales_and_offsets(self, grid: Grid, rows: int) -> tuple[Tensor, Tensor]:
        return self._with_signs(self._by_group(grid, "scales", "steps"), grid["signs"])

    @property
    def scale_search(self) -> ScaleSearch | None:
        limits = self._scale_limits._replace(zero=self._zero_level)
        moves = _SIGNED_CANDIDATES if self.bits < 6 else _FINE_SIGNED_CANDIDATES
        return ScaleSearch(moves, limits) if self.bits < 8 else None

    def start_search(self, weight: Tensor, importance: Tensor) -> Tensor:
        longer_side = self._zero_level - float(self.sorted_levels[0])
        return self._steps_for(fusing.peaks_of(self.grouped(weight)) / longer_side).expand(4, -1, -1)

    def end_search(self, rounded: Tensor, grids: Tensor) -> Quantized:
        grid = self._counted(grids[0].abs(), grids[2], "scales", "steps")
        return self.quantize(rounded, grid | {"signs": grids[0].sign().half()})

    @property
    def _zero_level(self) -> float:
        return float(self.middle)

    def _with_signs(self, scales: Tensor, signs: Tensor) -> tuple[Tensor, Tensor]:
        return scales, scales * torch.where(signs > 0, -self.middle, self.middle - self.top)


@dataclass(frozen=True, kw_only=True)
class OffsetBlocks(Blocks):
    """A block format with a scale and a minimum for each group, such as Q4_1 or Q4_K: w = q * d - m."""

    @property
    def grid_parts(self) -> tuple[str, ...]:
        return ("scales", "minimums", "steps", "minimum_steps") if self.most_steps else ("scales", "minimums")

    def fit(self, weight: Tensor, importance: Tensor | None = None) -> Grid:
        """Fits scales and minimums by weighted least squares over several clipped ranges, and refines the best."""
        groups = self.grouped(weight)
        weighting = self._weighting(weight, importance)
        low = groups.amin(-1).clamp(max=0)
        high = groups.amax(-1)
        mean = (groups * weighting).sum(-1)
        deviations = (groups - mean[..., None]).mul_(weighting)

        def line(scales: Tensor, offsets: Tensor) -> Tensor:
            """Regresses the weights on their codes. Returns the explained variance, the slope and the mean code."""
            codes = self._nearest(groups, scales, offsets)
            mean_code = torch.linalg.vecdot(codes, weighting)
            covariance = torch.linalg.vecdot(codes.sub_(mean_code[..., None]), deviations)
            variance = torch.linalg.vecdot(codes.square_(), weighting)
            # The minimum is stored unsigned, so the line may not start above zero.
            is_valid = (variance > 0.1) & (covariance > 0) & (mean * variance <= covariance * mean_code)
            slopes = (covariance / variance).where(is_valid, scales)
            return torch.stack([(covariance * slopes).where(is_valid, 0), slopes, mean_code])

        best = line((high - low) / self.top, low)
        for below, above in _MARGINS:
            scales = (high - low) / (self.top + below + above)
            found = line(scales, low + below * scales)
            best = found.where(found[0] > best[0], best)
        _, scales, mean_code = line(best[1], mean - best[1] * best[2])
        grid = self._stored(scales, "scales", "steps", least=1)
        minimums = (self._by_group(grid, "scales", "steps") * mean_code - mean).clamp(min=0)
        grid |= self._stored(minimums, "minimums", "minimum_steps", least=0)
        if self.most_steps and importance is not None:
            start = counts.Start(
                *self._counts_and_steps(grid, "scales", "steps"),
                *self._counts_and_steps(grid, "minimums", "minimum_steps"),
            )
            found = counts.search(groups, weighting, start, _OFFSET_MOVES, counts.Limits(self.top, 0, self.most_steps))
            grid["steps"], grid["minimum_steps"] = found.half()
        return grid

    def scales_and_offsets(self, grid: Grid, rows: int) -> tuple[Tensor, Tensor]:
        return self._by_group(grid, "scales", "steps"), -self._by_group(grid, "minimums", "minimum_steps")

    @property
    def scale_search(self) -> ScaleSearch | None:
        limits = self._scale_limits._replace(has_minimum=True, minimum_pace=_MINIMUM_MOVE)
        moves = _OFFSET_CANDIDATES if self.bits > 2 else _COARSE_OFFSET_CANDIDATES
        return ScaleSearch(moves, limits) if self.bits < 8 else None

    def start_search(self, weight: Tensor, importance: Tensor) -> Tensor:
        low, high = fusing.ranges_of(self.grouped(weight))
        return torch.stack([self._steps_for((high - low) / self.top), self._steps_for(-low)] * 2)

    def end_search(self, rounded: Tensor, grids: Tensor) -> Quantized:
        grid = self._counted(grids[0], grids[2], "scales", "steps")
        return self.quantize(rounded, grid | self._counted(grids[1].abs(), grids[3], "minimums", "minimum_steps"))
