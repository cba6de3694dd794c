"""Chooses where weights are rounded: on a GPU that runs the fused kernels, and otherwise on the CPU."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from qtool.methods.statistics.statistics import Statistics
from qtool.numeric.ggml_types import GGML_TYPES
from qtool.numeric.kernels import fusing
from qtool.numeric.panel_rounding import round_groups

Seen = TypeVar("Seen", bound=Statistics | None)

_CPU = torch.device("cpu")


def rounding_device(device: torch.device) -> torch.device:
    """Returns the device that rounds a model which runs on `device`. That is never MPS, which also lacks fp64."""
    if device.type in ("cpu", "meta"):
        return device
    return device if fusing.takes_triton(torch.empty(1, device=device)) and _runs_panel_kernel(device) else _CPU


def statistics_on(device: torch.device, statistics: Sequence[Seen], layers: Collection[str] = ()) -> list[Seen]:
    """Moves statistics to a device. Of the output factors, it keeps those of `layers`."""

    def needed(seen: Statistics) -> Statistics:
        return replace(
            seen, output_factors={name: each for name, each in seen.output_factors.items() if name in layers}
        )

    return _moved([needed(each) if isinstance(each, Statistics) else None for each in statistics], device, {})


def _moved(value: Any, device: torch.device, copies: dict[int, Tensor]) -> Any:
    """Moves the tensors in nested records. A tensor that several share, as experts do, is copied once."""
    if isinstance(value, Tensor):
        if id(value) not in copies:
            copies[id(value)] = value.to(device)
        return copies[id(value)]
    if is_dataclass(value) and not isinstance(value, type):
        return replace(
            value, **{each.name: _moved(getattr(value, each.name), device, copies) for each in fields(value)}
        )
    if isinstance(value, Mapping):
        return {key: _moved(part, device, copies) for key, part in value.items()}
    if isinstance(value, tuple | list):
        parts = [_moved(part, device, copies) for part in value]
        return value._make(parts) if hasattr(value, "_make") else type(value)(parts)
    return value


@cache
def _runs_panel_kernel(device: torch.device) -> bool:
    """True if Triton rounds a small panel correctly. It is tried up front, so that a whole run rounds in one place."""
    format = GGML_TYPES["Q4_0"]
    groups = torch.arange(64 * 32.0, device=device).sin().view(64, 32)
    search = format.scale_search
    assert search
    round_groups(groups, format.start_search(groups, groups.new_ones(32)).contiguous(), format, search)
    return fusing.has_passed("round_levels", device)
