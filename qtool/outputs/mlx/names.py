"""mlx-lm's name for each module, and its stacks of experts as a tensor for each expert."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from qtool.model.layers import is_within
from qtool.outputs.mlx.families import MlxFamily
from qtool.storage.checkpoint import Checkpoint, Header, Spec
from qtool.storage.shards import Shard, lay_out

if TYPE_CHECKING:
    from qtool.model.structure.skeleton import Skeleton

Renamed = Mapping[str, str | list[str]]
"""By mlx-lm's name, where the source has another: that of the module, or of each expert's in a stack."""

_EXPERT = re.compile(r"\.experts\.\d+\.")


class _Home(NamedTuple):
    name: str
    expert: int | None


def renamed_modules(skeleton: "Skeleton", family: MlxFamily) -> Renamed:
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
        path, stacked = _EXPERT.subn(f".{family.stack}.", outer + module.replace(".mlp.", f".{family.mixture}."))
        if not stacked and path != source and not is_tied:
            renamed[path] = source
        elif stacked and key.endswith(".weight"):
            renamed[path] = [*renamed.get(path, ()), source]
    return renamed


def stacked_files(specs: Header, renamed: Renamed, limit: int | None) -> list[Shard]:
    """The files have mlx-lm's names, and their offsets go by the source's."""
    homes = _homes(specs, renamed)
    shards = lay_out(stacked_specs(specs, renamed), limit)
    return [
        replace(
            shard,
            offsets={
                name: shard.offsets[home.name] + (home.expert or 0) * specs[name].nbytes
                for name, home in homes.items()
                if home.name in shard.offsets
            },
        )
        for shard in shards
    ]


def stacked_specs(specs: Header, renamed: Renamed) -> Header:
    stacked: Header = {}
    for name, home in _homes(specs, renamed).items():
        spec = specs[name]
        module = home.name.rpartition(".")[0]
        stacked[home.name] = spec if home.expert is None else Spec(spec.dtype, (len(renamed[module]), *spec.shape))
    return stacked


def _homes(specs: Header, renamed: Renamed) -> dict[str, _Home]:
    by_source = {source: _Home(path, expert) for path in renamed for expert, source in _sources(renamed[path])}
    homes = {}
    for name in specs:
        module, _, part = name.rpartition(".")
        path, expert = by_source.get(module, (module, None))
        homes[name] = _Home(f"{path}.{part}", expert)
    return homes


def _sources(stated: str | list[str]) -> list[tuple[int | None, str]]:
    return [(None, stated)] if isinstance(stated, str) else list(enumerate(stated))


@dataclass(frozen=True)
class Unstacked(Checkpoint):
    """With the source's names."""

    base: Checkpoint
    homes: Mapping[str, _Home]

    @classmethod
    def of(cls, base: Checkpoint, renamed: Renamed) -> "Unstacked":
        found = cls(base.folder, {}, {}, base, homes := {})
        for name, spec in base.specs.items():
            module, _, part = name.rpartition(".")
            for expert, source in _sources(renamed.get(module, module)):
                homes[own := f"{source}.{part}"] = _Home(name, expert)
                found.specs[own] = spec if expert is None else Spec(spec.dtype, spec.shape[1:])
                found.files[own] = base.files[name]
        return found

    def read(self, name: str, index: int | None = None, *, mapped: bool = False) -> Tensor:
        tensor = self.base.read(*self.homes[name], mapped=mapped)
        return tensor if index is None else tensor[index]
