"""Maps between the source's module names and mlx-lm's, which stacks the MoE experts of a layer in one tensor."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from qtool.model.layers import is_within
from qtool.model.structure.skeleton import Skeleton
from qtool.outputs.mlx.families import MlxFamily
from qtool.storage.checkpoint import Checkpoint, Header, Spec
from qtool.storage.shards import Shard, lay_out

Renamed = Mapping[str, str | list[str]]
"""Maps an mlx-lm module name to the source's different name, or to the names of the experts in its stack."""

_EXPERT = re.compile(r"\.experts\.\d+\.")


class _Location(NamedTuple):
    name: str
    expert: int | None


def renamed_modules(skeleton: Skeleton, family: MlxFamily) -> Renamed:
    renamed: dict[str, str | list[str]] = {}
    model = skeleton.model
    outer = "language_model." if family.is_always_wrapped or model.config is not model.config.get_text_config() else ""
    decoder, embedding = (skeleton.name_of(module) for module in (model.get_decoder(), model.get_input_embeddings()))
    for key, stored in ((key, skeleton.stored[key]) for key in skeleton.text_keys):
        module = key.rpartition(".")[0]
        source = stored.rpartition(".")[0]
        is_tied = module == "lm_head" and stored == skeleton.stored[f"{embedding}.weight"]
        if is_within(module, decoder):
            module = f"model{module.removeprefix(decoder)}"
        path, stacked = _EXPERT.subn(f".{family.stack}.", outer + module.replace(".mlp.", f".{family.moe_module}."))
        if not stacked and path != source and not is_tied:
            renamed[path] = source
        elif stacked and key.endswith(".weight"):
            renamed[path] = [*renamed.get(path, ()), source]
    return renamed


def stacked_files(specs: Header, renamed: Renamed, limit: int | None) -> list[Shard]:
    """Lays out shards with mlx-lm's tensor names in their headers, and their offsets keyed by the source's names."""
    locations = _locations(specs, renamed)
    shards = []
    for shard in lay_out(stacked_specs(specs, renamed), limit):
        held = {name: where for name, where in locations.items() if where.name in shard.offsets}
        offsets = {name: shard.offsets[at] + (expert or 0) * specs[name].nbytes for name, (at, expert) in held.items()}
        shards.append(replace(shard, offsets=offsets))
    return shards


def stacked_specs(specs: Header, renamed: Renamed) -> Header:
    stacked: Header = {}
    for name, (at, expert) in _locations(specs, renamed).items():
        experts = () if expert is None else (len(renamed[at.rpartition(".")[0]]),)
        stacked[at] = Spec(specs[name].dtype, (*experts, *specs[name].shape))
    return stacked


def mlx_modules(renamed: Renamed) -> dict[str, _Location]:
    """Maps each renamed source module to mlx-lm's name for it and, for an expert, its index in the stack."""
    return {source: _Location(path, expert) for path in renamed for expert, source in _sources(renamed[path])}


def _locations(specs: Header, renamed: Renamed) -> dict[str, _Location]:
    by_source = mlx_modules(renamed)
    locations = {}
    for name in specs:
        module, _, part = name.rpartition(".")
        path, expert = by_source.get(module, (module, None))
        locations[name] = _Location(f"{path}.{part}", expert)
    return locations


def _sources(stated: str | list[str]) -> list[tuple[int | None, str]]:
    return [(None, stated)] if isinstance(stated, str) else list(enumerate(stated))


@dataclass(frozen=True)
class Unstacked(Checkpoint):
    """A view of an MLX checkpoint under the source's tensor names, with one tensor for each MoE expert."""

    base: Checkpoint
    locations: Mapping[str, _Location]

    @classmethod
    def of(cls, base: Checkpoint, renamed: Renamed) -> "Unstacked":
        found = cls(base.folder, {}, {}, base, locations := {})
        for name, spec in base.specs.items():
            module, _, part = name.rpartition(".")
            for expert, source in _sources(renamed.get(module, module)):
                locations[own := f"{source}.{part}"] = _Location(name, expert)
                found.specs[own] = spec if expert is None else Spec(spec.dtype, spec.shape[1:])
                found.files[own] = base.files[name]
        return found

    def read(self, name: str, index: int | None = None, *, mapped: bool = False) -> Tensor:
        tensor = self.base.read(*self.locations[name], mapped=mapped)
        return tensor if index is None else tensor[index]
