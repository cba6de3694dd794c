"""Traces one short run of a block, to find which layers share an input and which add to the residual stream."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, compress, groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qtool.model.block import Block, Call
from qtool.model.layers import Layer, is_within, qualified

_MOST_PROJECTIONS = 16

Watcher = Callable[[str, Any], None]


class Tail(NamedTuple):
    """The last linear layer of a submodule, whose output the submodule returns as its own."""

    layer: str
    nones: int | None
    """The number of Nones that follow the output in a tuple, or None if the submodule returns no tuple."""


@dataclass(frozen=True)
class BlockGraph:
    order: list[str]
    """The modules that have a weight of their own, in the order in which they first ran."""
    input_groups: list[tuple[Layer, ...]]
    """The linear layers, in sets that read the same input. A layer that did not run is a set of its own."""
    residual_projections: dict[str, float]
    """The layers whose outputs are added to the residual stream, each with its factor. It is empty if there is none."""
    finished_before: dict[str, list[str]]
    """For each linear layer and MoE module, the outermost submodules that run once and end before it."""
    parts: list[str]
    """The outermost submodules that run once, such as the attention and the MLP."""
    tails: dict[str, Tail]
    """The last linear layer of each submodule that returns that layer's output."""
    experts: dict[str, list[tuple[Layer, ...]]]
    """The layers of each MoE module, in sets that share an input. They are in none of the other fields."""

    @property
    def all_input_groups(self) -> list[tuple[Layer, ...]]:
        return [*self.input_groups, *chain.from_iterable(self.experts.values())]


@torch.no_grad()
def trace_graph(block: Block, layers: Mapping[str, Layer], probe: Call, dtype: torch.dtype | None = torch.float32) -> BlockGraph:
    """Runs the block in `dtype`, or as it is for None. Residual projections can be found only in fp32."""
    inputs: dict[str, list[Any]] = {}  # kept alive, so that no two get the same id
    outputs: dict[str, Tensor] = {}
    returned: dict[str, Any] = {}
    ended: list[str] = []
    ended_before: dict[str, int] = {}
    experts = _expert_input_groups(layers[name] for name in block.submodules() if name in layers)
    within_experts = tuple(f"{experts_module}." for experts_module in experts)
    modules = {name: module for name, module in block.submodules().items() if not name.startswith(within_experts)}
    linears = [name for name in modules if name in layers and layers[name].kind != "embedding"]

    def begin(name: str, given: Any) -> None:
        inputs.setdefault(name, []).append(given)
        ended_before.setdefault(name, len(ended))

    def end(name: str, output: Any) -> None:
        ended.append(name)
        returned[name] = output
        if (name in linears or name in experts) and isinstance(output, Tensor):
            outputs[name] = output.clone()

    if dtype:
        probe = probe.to(dtype)
        block = block.to(dtype)
    with hooked(modules, modules, before=begin, after=end):
        result = block.run(probe)
    input_group: dict[object, list[Layer]] = {}
    for name in dict.fromkeys([*inputs, *linears]):
        if name in linears:
            input_group.setdefault(tuple(map(id, inputs[name])) if name in inputs else name, []).append(layers[name])
    once = {name for name, calls in Counter(ended).items() if calls == 1}
    groups = {name for name in once if any(other != name and is_within(other, name) for other in linears)}
    # A group may change its last layer's output in place, and still return the same tensor.
    candidates = [name for name in linears if name in once & outputs.keys()]
    is_intact = [_is_equal(returned[name], outputs[name]) for name in candidates]
    intact = list(compress(candidates, torch.stack(is_intact).tolist() if is_intact else []))
    single_outputs = {name: output for name, output in outputs.items() if name in once}
    return BlockGraph(
        order=[name for name in inputs if qualified(name, "weight") in block.tensors],
        input_groups=[tuple(members) for members in input_group.values()],
        residual_projections=_residual_projections(first_argument(probe.args, probe.kwargs), result, single_outputs),
        finished_before={name: _outermost(groups, ended[: ended_before.get(name, 0)]) for name in (*linears, *experts)},
        parts=_outermost(groups - {block.name}, ended),
        tails={group: tail for group in groups - {block.name} if (tail := _tail(group, intact, returned))},
        experts=experts,
    )


@contextmanager
def hooked(
    modules: Mapping[str, nn.Module], names: Iterable[str], before: Watcher | None = None, after: Watcher | None = None
) -> Iterator[None]:
    """Calls `before(name, first argument)` and `after(name, output)` whenever one of the named modules runs."""
    with ExitStack() as hooks:
        for name in names:
            if before:
                hook = partial(lambda name, _, args, kwargs: before(name, first_argument(args, kwargs)), name)
                hooks.enter_context(modules[name].register_forward_pre_hook(hook, with_kwargs=True))
            if after:
                hook = partial(lambda name, _, args, output: after(name, output), name)
                hooks.enter_context(modules[name].register_forward_hook(hook))
        yield


def _expert_input_groups(layers: Iterable[Layer]) -> dict[str, list[tuple[Layer, ...]]]:
    experts_modules: dict[str, list[tuple[Layer, ...]]] = {}
    for _, members in groupby((layer for layer in layers if layer.expert), lambda layer: layer.name.rpartition(".")[0]):
        *inward, down = members
        experts_modules.setdefault(down.experts_module, []).extend([tuple(inward), (down,)])
    return experts_modules


def first_argument(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return next(iter((*args, *kwargs.values())), None)


def first_output(output: Any) -> Any:
    return output[0] if isinstance(output, tuple | list) and output else output


def _is_equal(one: Tensor, other: Tensor) -> Tensor:
    """Compares two tensors without a device synchronization."""
    return (one == other).all() if one.shape == other.shape else one.new_zeros((), dtype=torch.bool)


def _outermost(groups: set[str], ended: list[str]) -> list[str]:
    kept: list[str] = []
    for name in reversed(ended):  # a parent ends after its children
        if name in groups and not any(is_within(name, parent) for parent in kept):
            kept.append(name)
    return kept


def _tail(group: str, layers: list[str], returned: Mapping[str, Any]) -> Tail | None:
    output = returned[group]
    first, *rest = output if type(output) is tuple and output else (output,)
    layer = next((name for name in layers if is_within(name, group) and returned[name] is first), None)
    if layer is None or any(part is not None for part in rest):
        return None
    return Tail(layer, len(rest) if type(output) is tuple else None)


def _residual_projections(hidden: Any, result: Any, outputs: dict[str, Tensor]) -> dict[str, float]:
    """Finds the layers that add to the residual stream, by least squares. Returns none unless the fit is exact."""
    result = first_output(result)
    if not (isinstance(hidden, Tensor) and isinstance(result, Tensor) and hidden.shape == result.shape):
        return {}
    shapes = hidden.shape, hidden.flatten(0, -2).shape if hidden.dim() > 1 else None
    candidates = {name: output.flatten() for name, output in outputs.items() if output.shape in shapes}
    if not 0 < len(candidates) <= _MOST_PROJECTIONS:
        return {}
    columns = torch.stack([*candidates.values(), (result - hidden).flatten()], 1).cpu().double()
    terms = columns[:, :-1]
    added = columns[:, -1]
    if not columns.isfinite().all():
        return {}
    factors = torch.linalg.pinv(terms.T @ terms, hermitian=True) @ (terms.T @ added)
    if not (terms @ factors - added).norm() < 1e-3 * added.norm():
        return {}
    return {
        name: round(factor, 3) for name, factor in zip(candidates, factors.tolist(), strict=True) if abs(factor) > 0.01
    }
