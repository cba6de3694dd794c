"""Picks the on-disk layout, and refuses one whose loader would get the model wrong."""

from collections.abc import Iterable, Mapping

import torch

from qtool.errors import InputError, abridged
from qtool.model.layers import Layer
from qtool.model.outline import Outline
from qtool.model.skeleton import Skeleton
from qtool.outputs.bitsandbytes import Bitsandbytes
from qtool.outputs.catalog import LAYOUTS
from qtool.outputs.compressed_tensors import CompressedTensors
from qtool.outputs.layout import Layout
from qtool.outputs.native import Native
from qtool.planning.assign import Assignment
from qtool.planning.stock_loader import loader_objection


def choose_layout(
    wanted: str, outline: Outline, assignment: Assignment, dtype: torch.dtype
) -> tuple[Layout, list[str]]:
    """The layout, and notes on the choice."""
    if wanted != "auto":
        layout = LAYOUTS[wanted](dtype)
        if objection := _objection(layout, outline, assignment):
            raise InputError(f"The {wanted} layout is wrong for this job: {objection}. Use --format auto.")
        return layout, []
    all_nf4 = all(number.name == "nf4" for number in assignment.formats.values())
    stock, native = (Bitsandbytes if all_nf4 else CompressedTensors)(dtype), Native(dtype)
    if not (objection := _objection(stock, outline, assignment)):
        return stock, []
    if last_objection := _objection(native, outline, assignment):
        raise InputError(
            f"No layout suits this job. {stock.name}: {objection}. qtool: {last_objection}. Use another method."
        )
    return native, [f"The {stock.name} layout is wrong for this job: {objection}."]


def _objection(layout: Layout, outline: Outline, assignment: Assignment) -> str | None:
    layers, formats = outline.layers, assignment.formats
    for name, number in formats.items():
        if objection := layout.objection(layers[name], number):
            return f"{objection} ({name})"
    if layout.loader_package and isinstance(outline, Skeleton):
        model_type = outline.model.config.model_type
        if objection := layout.model_objection(formats, model_type) or loader_objection(outline, formats, layout):
            return objection
    ragged = [name for name, f in formats.items() if f.group_rows == 1 and layers[name].columns % (f.group_size or 1)]
    if layout.holds_short_groups or not ragged:
        return None
    # A size that the user chose is never traded for another layout behind their back.
    if chosen := [name for name in ragged if name in assignment.chosen_sizes]:
        raise InputError(
            f"Groups of {formats[chosen[0]].group_size} do not divide the inputs of {_with_widths(chosen, layers)}, "
            f"as the {layout.name} layout requires. {_sizes_that_fit(layers[name].columns for name in formats)}"
        )
    return f"no usual group size divides the inputs of {_with_widths(ragged, layers)}"


def _with_widths(names: list[str], layers: Mapping[str, Layer]) -> str:
    return abridged(f"{name} ({layers[name].columns})" for name in names)


def _sizes_that_fit(widths: Iterable[int]) -> str:
    distinct = set(widths)
    sizes = [str(size) for size in (256, 128, 64, 32, 16, 8) if all(width % size == 0 for width in distinct)]
    fitting = f"Sizes that fit: {', '.join(sizes)}. " if sizes else ""
    return f"{fitting}--format qtool takes any size."
