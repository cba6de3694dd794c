"""Defines the interface of number formats: fit a grid (scales, zero points) to weights, encode on it, and decode."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from qtool.numeric.lattice import IQuantCodebook
from qtool.numeric.scale_search import ScaleSearch

Grid = dict[str, Tensor]
"""A quantized matrix's parameters by name, such as "scales" and "zeros", each [rows, groups]."""

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
GROUP_SIZES = (128, 64, 32)
"""The usual group sizes, in the order in which the planner tries them."""
SMALLEST_NORMAL = torch.finfo(torch.float32).tiny
_BAND_WEIGHTS = 1 << 20
_BAND_WEIGHTS_ON_A_GPU = 1 << 26


@dataclass(frozen=True)
class InputFormat(ABC):
    """An activation format: how an inference server quantizes a layer's inputs at run time."""

    name: str
    description: str
    group_size: int | None = None
    """The number of activations that share a scale. None means one scale for each token."""

    is_static: ClassVar[bool] = False
    """True if the activation scale is measured on calibration data and stored in the checkpoint."""

    def round(self, inputs: Tensor, stored_scale: float | None = None) -> Tensor:
        tokens = inputs.detach().float().reshape(-1, inputs.shape[-1])
        groups = tokens.unflatten(-1, (-1, self.group_size or inputs.shape[-1]))
        rounded = self._round_groups(groups, stored_scale).reshape(inputs.shape).to(inputs.dtype)
        return inputs + (rounded - inputs).detach() if inputs.requires_grad else rounded

    def scale_for(self, peak: float, dtype: torch.dtype) -> float:
        """Returns the static scale for activations up to `peak` in a model of this dtype. Dynamic formats give 1."""
        return 1.0

    @abstractmethod
    def _round_groups(self, groups: Tensor, stored_scale: float | None) -> Tensor: ...


@dataclass(frozen=True, kw_only=True)
class Format(ABC):
    """A weight format: it stores an fp32 matrix as unsigned codes, with scales for each group of columns."""

    name: str
    bits: int
    group_size: int | None = None
    """The number of columns that share a scale, or None for the whole row. A row's last group may be short."""
    group_rows: int = 1
    scale_dtype: torch.dtype = torch.float32
    inputs: InputFormat | None = None
    """The format to which the layer's activations are quantized at run time. None leaves them float."""

    shares_a_scale: ClassVar[bool] = False
    """True if matrices that a server fuses share one scale, which `for_peak` fixes before rounding."""
    is_for_servers: ClassVar[bool] = False
    """True if only the checkpoint layouts for inference servers can store this format's scales."""
    own_layout: ClassVar[str | None] = None
    """The name of the only checkpoint layout that can store this format, or None if there is no such limit."""
    needs_calibration: ClassVar[bool] = False
    """True if the format is unusable without calibration data, as the i-quants are."""

    @property
    def awaits_a_peak(self) -> bool:
        """True if the format's shared scale is not fixed yet. Rounding then derives it from the matrix alone."""
        return False

    def for_peak(self, peak: float) -> Self:
        """Returns the format with its shared scale fixed for matrices whose largest magnitude is `peak`."""
        return self

    @property
    def grid_parts(self) -> tuple[str, ...]:
        return ("scales",)

    @property
    def code_bits(self) -> int:
        """Returns the bits in one weight's unpacked code. A file may store a run of codes in fewer."""
        return self.bits

    @property
    def code_dtype(self) -> torch.dtype:
        return torch.uint8 if self.bits <= 8 else torch.int16

    @property
    def spans_rows(self) -> bool:
        """True if a row's stored scales depend on other rows, so they must be fitted to the whole matrix at once."""
        return False

    @abstractmethod
    def fit(self, weight: Tensor, importance: Tensor | None = None) -> Grid:
        """Fits scales and offsets to `weight`. A search weights the error of column j by `importance[j]`."""

    @abstractmethod
    def encode(self, weight: Tensor, grid: Grid) -> Tensor:
        """Rounds each weight to the nearest level under the given scales (RTN), and returns the codes."""

    @abstractmethod
    def decode(self, codes: Tensor, grid: Grid) -> Tensor:
        """Dequantizes codes to fp32 weights."""

    @property
    def sorted_levels(self) -> Tensor:
        """Returns the rising levels, integers by default, such that each weight is level * scale + offset."""
        return torch.arange(2**self.bits, dtype=torch.float32)

    def scales_and_offsets(self, grid: Grid, rows: int) -> tuple[Tensor, Tensor]:
        scales = grid["scales"].float().repeat_interleave(self.group_rows, 0)[:rows]
        return scales, torch.zeros_like(scales)

    def clipped_grids(self, weight: Tensor) -> Iterator[Grid]:
        """Yields candidate scales with clipped ranges, for a caller that can judge them better than `fit`."""
        yield from ()

    @property
    def scale_search(self) -> ScaleSearch | None:
        """Returns the scales that GPTQ tries for each group when it reaches that group, or None for a fixed grid."""
        return None

    def start_search(self, weight: Tensor, importance: Tensor) -> Tensor:
        """Returns [4, rows, groups]: each group's first scale and offset, and the steps that those are stored in."""
        raise NotImplementedError

    def end_search(self, rounded: Tensor, grids: Tensor) -> "Quantized":
        """Encodes rounded weights, given the tensor from `start_search` with the chosen scales and offsets in it."""
        raise NotImplementedError

    @property
    def run_width(self) -> int:
        """Returns how many columns are vector-quantized together: 8 for IQ1 to IQ3, and otherwise 1."""
        return 1

    def codebook(self, device: torch.device) -> IQuantCodebook:
        raise NotImplementedError

    def quantize(self, weight: Tensor, grid: Grid | None = None) -> "Quantized":
        """Quantizes a matrix of any float dtype by RTN. The scales are fitted unless `grid` gives them."""
        if grid is None and self.awaits_a_peak:
            return self.for_peak(float(weight.abs().max())).quantize(weight)
        band_weights = _BAND_WEIGHTS if weight.is_cpu else _BAND_WEIGHTS_ON_A_GPU
        if grid is None and not weight.is_meta and len(weight) > self._band_height(weight, band_weights):
            return self.in_bands(weight, self.quantize, band_weights)
        weight = weight.float()
        grid = grid or self.fit(weight)
        return Quantized(self, self.encode(weight, grid), grid)

    def in_bands(self, weight: Tensor, rounding: Callable[[Tensor], "Quantized"], band_weights: int) -> "Quantized":
        """Quantizes a matrix in cache-sized chunks of rows, so that no fp32 copy of the whole is made."""
        height = min(self._band_height(weight, band_weights), len(weight))
        widened = weight.new_empty((height, weight.shape[1]), dtype=torch.float32)
        grids = []
        codes = weight.new_empty(weight.shape, dtype=self.code_dtype)
        for band, place in zip(weight.split(height), codes.split(height), strict=True):
            quantized = rounding(widened[: len(band)].copy_(band))
            place.copy_(quantized.codes)
            grids.append(quantized.grid)
        return Quantized(self, codes, {part: torch.cat([grid[part] for grid in grids]) for part in self.grid_parts})

    def _band_height(self, weight: Tensor, band_weights: int) -> int:
        return max(1, band_weights // max(1, weight.shape[1] * self.group_rows)) * self.group_rows

    def residual(self, weight: Tensor, grid: Grid) -> Tensor:
        """Returns the quantization error: the weights minus their dequantized values."""
        return weight - self.decode(self.encode(weight, grid), grid)

    def group_width(self, columns: int) -> int:
        return max(1, min(self.group_size or columns, columns))

    def grid_shape(self, rows: int, columns: int) -> tuple[int, int]:
        return -(-rows // self.group_rows), -(-columns // self.group_width(columns))

    def part_shape(self, part: str, rows: int, columns: int) -> tuple[int, int]:
        return self.grid_shape(rows, columns)

    def grouped(self, matrix: Tensor) -> Tensor:
        """Reshapes a matrix to [rows, groups, width]. It pads with zeros, which every format holds exactly."""
        rows, columns = matrix.shape
        width = self.group_width(columns)
        if columns % width:
            matrix = torch.nn.functional.pad(matrix, (0, -columns % width))
        return matrix.reshape(rows, matrix.shape[1] // width, width)

    @property
    def scale_limits(self) -> tuple[float, float]:
        """Returns the least and greatest scales that can be stored and have a finite reciprocal."""
        stored = torch.finfo(self.scale_dtype)
        return max(stored.tiny * stored.eps, SMALLEST_NORMAL), stored.max

    def stored_scales(self, scales: Tensor) -> Tensor:
        """Rounds scales to their stored precision, so that quantization uses the values that a loader will."""
        return scales.clamp(*self.scale_limits).to(self.scale_dtype)

    def with_scales(self, grid: Grid, scales: Tensor) -> Grid:
        """Returns a whole matrix's parameters with the scales replaced, and rounded to their stored precision."""
        return grid | {"scales": self.stored_scales(scales)}

    @property
    def tuned_parts(self) -> tuple[str, ...]:
        """Names the parameters that are stored finely enough for gradient descent. The weights scale with them."""
        return tuple(part for part in ("scales", "minimums") if part in self.grid_parts)

    def with_tuned(self, grid: Grid, tuned: Grid) -> Grid:
        """Returns a matrix's parameters with the trained ones replaced, and rounded to their stored precision."""
        others = {part: values.to(self.scale_dtype) for part, values in tuned.items() if part != "scales"}
        return self.with_scales(grid, tuned["scales"]) | others if tuned else grid

    @property
    def grouping(self) -> str:
        if self.group_rows > 1:
            return f"blocks of {self.group_rows}x{self.group_size}"
        return f"groups of {self.group_size}" if self.group_size else "by channel"

    def __str__(self) -> str:
        if self.own_layout == "gguf":  # the name of a ggml type implies its grouping
            return self.name
        return f"{self.name}, {self.grouping}" + (f", with {self.inputs.description}" if self.inputs else "")


@dataclass(frozen=True)
class Quantized:
    """A quantized matrix before packing: one code for each weight, with the scales and other parameters."""

    format: Format
    codes: Tensor
    grid: Grid

    def decode(self) -> Tensor:
        return self.format.decode(self.codes, self.grid)

    def rows(self, picked: slice) -> "Quantized":
        """Returns some rows of a matrix whose scales each belong to one row."""
        return Quantized(self.format, self.codes[picked], {name: part[picked] for name, part in self.grid.items()})

    def to(self, device: torch.device) -> "Quantized":
        grid = {name: part.to(device) for name, part in self.grid.items()}
        return Quantized(self.format, self.codes.to(device), grid)


def as_divisors(scales: Tensor) -> Tensor:
    """Replaces scales that are zero or subnormal by the smallest normal float, so that dividing by them is safe."""
    return scales.where(scales.abs() > SMALLEST_NORMAL, SMALLEST_NORMAL)


def ungrouped(groups: Tensor, columns: int) -> Tensor:
    return groups.flatten(1)[:, :columns]
