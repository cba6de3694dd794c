"""What a job asks of a layout, and what the layout makes of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple

from qtool.model.layers import Layer
from qtool.model.structure.outline import AnyOutline
from qtool.numeric.format import GROUP_SIZES, Format
from qtool.outputs.vllm_ranks import split_inputs
from qtool.storage.checkpoint import Checkpoint
from qtool.storage.origin import Origin
from qtool.storage.source import Source


@dataclass(frozen=True)
class Request(Generic[AnyOutline]):
    source: Source
    outline: AnyOutline
    checkpoint: Checkpoint
    """The source's, with a tensor for each of the model's."""
    kinds: Sequence[str]
    """The kinds of layer that the recipe quantizes."""
    main_format: Format
    """The recipe's. Where it leaves the size of groups open, that is the smallest usual one."""
    rule_formats: Sequence[Format]
    calibrates: bool
    variant: str | None
    """Of a layout that has several, as `--gguf-type` names one."""
    kv_cache: bool = False
    ranks: int = 1
    """The GPUs that tensor parallelism is to spread each layer over."""
    is_in_a_set: bool = False
    """Whether other variants share its folder."""
    is_first: bool = True
    """The first variant of a set has the files that all share."""
    template: Any = None
    """The `Template` (see gguf/template) for `--template`: a float GGUF whose tensor names and metadata are kept."""
    may_split: bool = False
    """Whether the user set a largest file."""
    name: str | None = None
    """What the user calls the model in public."""
    context: int | None = None
    """The context length that the user will run it with."""

    @property
    def origin(self) -> Origin:
        return Origin.of(self.source, self.name)


class Scope(NamedTuple):
    """Which layers may be quantized."""

    kinds: Sequence[str]
    barred: dict[str, str]
    """Layers that stay float, each with the reason."""
    fused: Sequence[tuple[str, ...]] = ()
    """Siblings that a loader joins into one matrix, by the last part of their names."""
    ranks: int = 1
    group_sizes: tuple[int, ...] = GROUP_SIZES
    """To try in turn, where the recipe names none."""
    frozen: frozenset[str] = frozenset()
    """The keys of tensors that no scale may be folded into."""

    def grouped_width(self, layer: Layer) -> int:
        """What a group size must divide: the inputs that one GPU holds."""
        return split_inputs(layer, self.ranks)
