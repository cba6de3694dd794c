"""What every number format offers: fit a grid to each group of weights, encode on it, decode."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from qtool.numeric.lattice import Lattice

Grid = dict[str, Tensor]
"""A format's parameters by name (see `grid_parts`), each [rows, groups]."""

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
GROUP_SIZES = (128, 64, 32)
"""The usual ones, in the order that a plan tries them."""
SMALLEST_NORMAL = torch.finfo(torch.float32).tiny
_BAND_WEIGHTS = 1 << 20
_BAND_WEIGHTS_ON_A_GPU = 1 << 26


class Choices(NamedTuple):
    """Grids that one group of columns might take, each [rows, choices]. The first is the one that it has."""

    parts: Grid
    """Those parts of the grid in which they differ."""
    scales: Tensor
    offsets: Tensor


@dataclass(frozen=True)
class InputFormat(ABC):
    """A way in which a server rounds a layer's inputs as it runs."""

    name: str
    description: str
    group_size: int | None = None
    """Inputs that share a scale; None is all of a token's."""

    is_static: ClassVar[bool] = False
    """Whether it has a scale that is measured on calibration data, and stored."""

    def round(self, inputs: Tensor, stored_scale: float | None = None) -> Tensor:
        tokens = inputs.detach().float().reshape(-1, inputs.shape[-1])
        groups = tokens.unflatten(-1, (-1, self.group_size or inputs.shape[-1]))
        rounded = self._round_groups(groups, stored_scale).reshape(inputs.shape).to(inputs.dtype)
        return inputs + (rounded - inputs).detach() if inputs.requires_grad else rounded

    def scale_for(self, peak: float, dtype: torch.dtype) -> float:
        """The scale to store for inputs up to `peak`, in a model of this dtype. A dynamic format ignores it."""
        return 1.0

    @abstractmethod
    def _round_groups(self, groups: Tensor, stored_scale: float | None) -> Tensor: ...


@dataclass(frozen=True, kw_only=True)
class Format(ABC):
    """A way to store an fp32 matrix [rows, columns] as unsigned codes, with a grid for each group of columns."""

    name: str
    bits: int
    group_size: int | None = None
    """Columns that share a grid; None is the whole row. A row's last group may be short."""
    group_rows: int = 1
    scale_dtype: torch.dtype = torch.float32
    inputs: InputFormat | None = None
    """What the layer's inputs are rounded to as it runs. None leaves them float."""

    shares_a_scale: ClassVar[bool] = False
    """Whether matrices that a server joins have one scale between them, which `for_peak` fixes before rounding."""
    is_for_servers: ClassVar[bool] = False
    """Whether only a layout for servers stores its scales as they are meant to be."""
    own_layout: ClassVar[str | None] = None
    """The one layout that can store it, if there is only one."""
    needs_calibration: ClassVar[bool] = False
    """Whether a layer that is rounded to it without data is of no use."""

    @property
    def awaits_a_peak(self) -> bool:
        """Whether it shares a scale that is not fixed yet. Rounding then takes the matrix's own."""
        return False

    def for_peak(self, peak: float) -> Self:
        """For matrices whose largest magnitude is `peak`."""
        return self

    @property
    def grid_parts(self) -> tuple[str, ...]:
        return ("scales",)

    @property
    def code_bits(self) -> int:
        """What one code takes by itself. A file may hold a run of them in less."""
        return self.bits

    @property
    def code_dtype(self) -> torch.dtype:
        return torch.uint8 if self.bits <= 8 else torch.int16

    @property
    def spans_rows(self) -> bool:
        """Whether a row's stored scales depend on other rows', so that a grid must be fitted to the whole matrix."""
        return False

    @abstractmethod
    def fit(self, weight: Tensor, importance: Tensor | None = None) -> Grid:
        """The grid for `weight`. A format that searches counts the error of column j `importance[j]` times."""

    @abstractmethod
    def encode(self, weight: Tensor, grid: Grid) -> Tensor:
        """The nearest codes."""

    @abstractmethod
    def decode(self, codes: Tensor, grid: Grid) -> Tensor:
        """The fp32 values that the codes stand for."""

    @property
    def sorted_levels(self) -> Tensor:
        """The levels in rising order, such that every weight is level * scale + offset. Integers, unless overridden."""
        return torch.arange(2**self.bits, dtype=torch.float32)

    def scales_and_offsets(self, grid: Grid, rows: int) -> tuple[Tensor, Tensor]:
        """The fp32 scale and offset of each row's groups."""
        scales = grid["scales"].float().repeat_interleave(self.group_rows, 0)[:rows]
        return scales, torch.zeros_like(scales)

    def clipped_grids(self, weight: Tensor) -> Iterator[Grid]:
        """Narrower grids than `fit` might choose, for a caller that can judge them better."""
        yield from ()

    @property
    def has_choices(self) -> bool:
        """Whether GPTQ should try each group's `choices` as it comes to the group."""
        return False

    def choices(self, grid: Grid, group: int) -> Choices:
        raise NotImplementedError

    def place_of_group(self, group: int) -> int:
        """Where the grid has a group of the weight's columns."""
        return group

    @property
    def run_width(self) -> int:
        """Columns that are rounded together, onto the format's `lattice`."""
        return 1

    def lattice(self, device: torch.device) -> Lattice:
        raise NotImplementedError

    def quantize(self, weight: Tensor, grid: Grid | None = None) -> "Quantized":
        """`weight` may have any float dtype."""
        if grid is None and self.awaits_a_peak:
            return self.for_peak(float(weight.abs().max())).quantize(weight)
        band_weights = _BAND_WEIGHTS if weight.is_cpu else _BAND_WEIGHTS_ON_A_GPU
        if grid is None and not weight.is_meta and len(weight) > self._band_height(weight, band_weights):
            return self.in_bands(weight, self.quantize, band_weights)
        weight = weight.float()
        grid = grid or self.fit(weight)
        return Quantized(self, self.encode(weight, grid), grid)

    def in_bands(self, weight: Tensor, rounding: Callable[[Tensor], "Quantized"], band_weights: int) -> "Quantized":
        """A band of rows is widened and rounded while it is in the cache, so no fp32 copy of the whole is made."""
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
        """What rounding to the grid loses."""
        return weight - self.decode(self.encode(weight, grid), grid)

    def group_width(self, columns: int) -> int:
        return max(1, min(self.group_size or columns, columns))

    def grid_shape(self, rows: int, columns: int) -> tuple[int, int]:
        return -(-rows // self.group_rows), -(-columns // self.group_width(columns))

    def part_shape(self, part: str, rows: int, columns: int) -> tuple[int, int]:
        return self.grid_shape(rows, columns)

    def grouped(self, matrix: Tensor) -> Tensor:
        """`matrix` as [rows, groups, width]. Padding is zero, which every grid holds exactly."""
        rows, columns = matrix.shape
        width = self.group_width(columns)
        if columns % width:
            matrix = torch.nn.functional.pad(matrix, (0, -columns % width))
        return matrix.reshape(rows, matrix.shape[1] // width, width)

    @property
    def scale_limits(self) -> tuple[float, float]:
        """The least and greatest scale: storable, and with a finite reciprocal."""
        stored = torch.finfo(self.scale_dtype)
        return max(stored.tiny * stored.eps, SMALLEST_NORMAL), stored.max

    def stored_scales(self, scales: Tensor) -> Tensor:
        """Scales as they will be stored, so that rounding sees what the loader will."""
        return scales.clamp(*self.scale_limits).to(self.scale_dtype)

    def with_scales(self, grid: Grid, scales: Tensor) -> Grid:
        """A whole matrix's grid with other scales, as they will be stored."""
        return grid | {"scales": self.stored_scales(scales)}

    @property
    def tuned_parts(self) -> tuple[str, ...]:
        """The parts of the grid that are stored finely enough for gradient descent. The weights scale with them."""
        return tuple(part for part in ("scales", "minimums") if part in self.grid_parts)

    def with_tuned(self, grid: Grid, tuned: Grid) -> Grid:
        """With other values for those parts, as they will be stored."""
        others = {part: values.to(self.scale_dtype) for part, values in tuned.items() if part != "scales"}
        return self.with_scales(grid, tuned["scales"]) | others if tuned else grid

    @property
    def grouping(self) -> str:
        if self.group_rows > 1:
            return f"blocks of {self.group_rows}x{self.group_size}"
        return f"groups of {self.group_size}" if self.group_size else "by channel"

    def __str__(self) -> str:
        return f"{self.name}, {self.grouping}" + (f", with {self.inputs.description}" if self.inputs else "")


@dataclass(frozen=True)
class Quantized:
    """A rounded matrix before any layout packs it: one code for each weight, and the grid."""

    format: Format
    codes: Tensor
    grid: Grid

    def decode(self) -> Tensor:
        return self.format.decode(self.codes, self.grid)

    def to(self, device: torch.device) -> "Quantized":
        grid = {name: part.to(device) for name, part in self.grid.items()}
        return Quantized(self.format, self.codes.to(device), grid)


def as_divisors(scales: Tensor) -> Tensor:
    """Scales of either sign, kept away from zero."""
    return scales.where(scales.abs() > SMALLEST_NORMAL, SMALLEST_NORMAL)


def ungrouped(groups: Tensor, columns: int) -> Tensor:
    return groups.flatten(1)[:, :columns]
