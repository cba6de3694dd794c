"""Rounds a block's layers from statistics, wherever those came from."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby

import torch

from qtool.methods.log import Fallback, Log
from qtool.methods.nearest import NearestRounding
from qtool.methods.placement import rounding_device, statistics_on
from qtool.methods.stack import Stack
from qtool.methods.stage import RoundedBlock, Rounding
from qtool.methods.statistics.source import InputGroup, StatisticsSource
from qtool.methods.statistics.statistics import Statistics
from qtool.model.structure.sizes import experts_at_once
from qtool.numeric.format import Format, Quantized


@torch.no_grad()
def round_block(
    rounding: Rounding, start: RoundedBlock, formats: Mapping[str, Format], source: StatisticsSource, log: Log
) -> RoundedBlock:
    """Rounds each of the block's layers that has a format. One without statistics is rounded to nearest (RTN)."""
    layers = start.layers
    process_group = source.process_group
    held = (key.removesuffix("weight").removesuffix(".") for key in start.block.tensors)
    names = [name for name in held if name in formats and layers[name].weight_key in start.block.tensors]
    data_free = NearestRounding() if rounding.needs else rounding
    rounded: dict[str, Quantized] = {}

    def round_alone(name: str) -> None:
        rounded.update(_round(data_free, [Stack.of(start.block, [layers[name]], formats)], [None], log))

    measured = {layer.name for group in source.input_groups for layer in group}
    for name in (name for name in names if layers[name].kind == "embedding" and name not in measured):
        round_alone(name)  # first, so that later layers can correct its error
    for groups in _rounding_order(source.input_groups, formats, process_group.size):
        statistics = process_group.shard(source.statistics(groups, rounded, log))
        own = ([layer for layer in group if layer.name in formats] for group in process_group.shard(groups))
        stacks = [Stack.of(start.block, alike, formats) for alike in zip(*own, strict=True)] if statistics else []
        own_log = Log()
        for part, part_log in process_group.all_gather((_round(rounding, stacks, statistics, own_log), own_log)):
            rounded |= part
            log.extend(part_log)
        del stacks, statistics  # before the next are collected
    for name in [name for name in names if name not in rounded]:
        round_alone(name)
        if source.has_data:
            log.fall_back([name], Fallback.UNREACHED)
    return replace(start, rounded=rounded)


def _round(
    rounding: Rounding, stacks: Sequence[Stack], statistics: Sequence[Statistics | None], log: Log
) -> dict[str, Quantized]:
    if not stacks:
        return {}
    names = [name for stack in stacks for name in stack.names]
    home = stacks[0].weights.device
    if (device := rounding_device(home)) != home:
        stacks = [replace(stack, weights=stack.weights.to(device)) for stack in stacks]
        statistics = statistics_on(device, statistics, names)
    rounded = rounding.round(stacks, statistics, log)
    if missing := [name for name in names if name not in rounded]:
        raise LookupError(f"{type(rounding).__name__}.round must return every matrix, and left out {missing[0]}.")
    return {name: quantized.to(home) for name, quantized in rounded.items()}


def _rounding_order(
    groups: Sequence[InputGroup], formats: Mapping[str, Format], processes: int
) -> list[list[InputGroup]]:
    """Lists what is rounded at once: each dense group alone, then stacks of experts, their down projections last."""
    wanted = [group for group in groups if any(layer.name in formats for layer in group)]
    modules = list(dict.fromkeys(group[0].experts_module for group in wanted if group[0].expert))

    def kind(group: InputGroup) -> tuple[object, ...]:
        own = [layer for layer in group if layer.name in formats]
        shapes = [(each.name.rpartition(".")[2], each.rows, each.columns, str(formats[each.name])) for each in own]
        return modules.index(group[0].experts_module), group[0].ends_an_expert, shapes

    order = [[group] for group in wanted if not group[0].expert]
    for _, members in groupby(sorted((group for group in wanted if group[0].expert), key=kind), key=kind):
        alike = list(members)
        count = max(processes, experts_at_once(alike[0]))
        order += [alike[start : start + count] for start in range(0, len(alike), count)]
    return order
