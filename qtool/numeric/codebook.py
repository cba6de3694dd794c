"""nf4: sixteen quantiles of the normal distribution, scaled by each group's largest magnitude."""

from dataclasses import dataclass

import torch
from torch import Tensor

from qtool.numeric import level_rounding
from qtool.numeric.bnb import nest_scales, unnest_scales
from qtool.numeric.format import Format, Grid, ungrouped
from qtool.numeric.kernels import fusing

# The levels that define the format (Dettmers et al., QLoRA, appendix E).
NF4_LEVELS = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip
BEFORE_NESTING = "scales_before_nesting"
_SHRINKS = (1.0, 0.97, 0.94, 0.91, 0.88, 0.84, 0.8, 0.75)


@dataclass(frozen=True, kw_only=True)
class Codebook(Format):
    levels: tuple[float, ...]
    double_quant: bool = False
    """True if the scales are themselves quantized to 8 bits, as in QLoRA."""

    @property
    def spans_rows(self) -> bool:
        return self.double_quant

    def table(self, device: torch.device) -> Tensor:
        return torch.tensor(self.levels, dtype=torch.float32, device=device)

    @property
    def sorted_levels(self) -> Tensor:
        return self.table(torch.device("cpu"))

    def fit(self, weight: Tensor, importance: Tensor | None = None) -> Grid:
        """Fits a scale for each group: bitsandbytes' absmax without `importance`, and a searched one with it."""
        groups = self.grouped(weight)
        if importance is None:
            return {"scales": fusing.peaks_of(groups).to(self.scale_dtype)}
        weighting = self.grouped(importance[None])[0]
        scales = level_rounding.search_scales(groups, weighting, self.table(weight.device), _SHRINKS)
        return self.with_scales({}, scales) if self.double_quant else {"scales": scales.to(self.scale_dtype)}

    def with_scales(self, grid: Grid, scales: Tensor) -> Grid:
        """Replaces the scales. Double quantization is not idempotent, so the originals are kept for the writer."""
        if not self.double_quant:
            return super().with_scales(grid, scales)
        codes, offset, state = nest_scales(scales.detach().flatten().cpu())
        stored = unnest_scales(codes, state.code, state.absmax, state.blocksize, float(offset))
        return {"scales": stored.view_as(scales).to(scales.device), BEFORE_NESTING: scales.detach()}

    def encode(self, weight: Tensor, grid: Grid) -> Tensor:
        # The floor and the product with a reciprocal are bitsandbytes' arithmetic: the codes must equal its own.
        inverse = grid["scales"].float().clamp(min=1e-38).reciprocal()
        groups = self.grouped(weight)
        thresholds = level_rounding.midpoints(self.table(weight.device))
        if fusing.is_fused(groups) and len(self.levels) == 16:
            codes = groups.new_empty(groups.shape, dtype=torch.uint8)
            fusing.fused("encode_sixteen_levels", codes, groups, inverse, thresholds)
        else:
            scaled = (groups * inverse[..., None]).contiguous()
            codes = torch.bucketize(scaled, thresholds, out_int32=True).to(torch.uint8)
        return ungrouped(codes, weight.shape[1])

    def decode(self, codes: Tensor, grid: Grid) -> Tensor:
        values = self.table(codes.device)[self.grouped(codes).int()]
        return ungrouped(values.mul_(grid["scales"].float()[..., None]), codes.shape[1])

    def __str__(self) -> str:
        return super().__str__() + (", double quantization" if self.double_quant else "")


NF4 = Codebook(name="nf4", bits=4, levels=NF4_LEVELS)
