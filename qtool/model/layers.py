"""Finds and describes the layers of a module whose weights can be quantized."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

from torch import Tensor, nn

from qtool.model.experts import Expert

Kind = Literal["linear", "embedding", "head"]
Value = TypeVar("Value")


@dataclass(frozen=True)
class Layer:
    name: str
    kind: Kind
    rows: int
    """The number of output features."""
    columns: int
    """The number of input features. Quantization groups run along them."""
    transposed: bool = False
    """True if the weight is stored as [inputs, outputs], as in GPT-2's Conv1D."""
    subclassed: bool = False
    expert: bool = False
    """True if the layer belongs to an MoE expert, which transformers keeps stacked with the others."""

    @property
    def weight_key(self) -> str:
        return qualified(self.name, "weight")

    @property
    def experts_module(self) -> str:
        """Returns the name of the module that holds all the experts, given a layer of one of them."""
        return self.name.rsplit(".", 2)[0]

    @property
    def stack_pattern(self) -> str:
        """Returns the layer's name or, in an MoE expert, a glob that matches the same layer of every expert."""
        return f"{self.experts_module}.*.{self.name.rpartition('.')[2]}" if self.expert else self.name

    @property
    def is_repeat(self) -> bool:
        """True if the layer belongs to an MoE expert other than the first, and so repeats its shapes."""
        return self.expert and not self.name.startswith(f"{self.experts_module}.0.")

    @property
    def ends_an_expert(self) -> bool:
        return self.expert and self.name.endswith(".down_proj")

    @property
    def compared_module(self) -> str:
        """Returns the module at which the layer's error is measured. Experts count as one, as routing may differ."""
        return self.experts_module if self.expert else self.name

    def oriented(self, weight: Tensor) -> Tensor:
        """Converts a weight from its stored orientation to [outputs, inputs], or back."""
        return weight.T if self.transposed else weight


def find_layers(root: nn.Module, head: nn.Module | None = None) -> dict[str, Layer]:
    layers = {}
    experts = {name for name, module in root.named_modules() if isinstance(module, Expert)}
    for name, module in root.named_modules():
        weight = dict(module.named_parameters(recurse=False)).get("weight")
        if weight is None or weight.dim() != 2:
            continue
        if isinstance(module, nn.Linear):
            kind: Kind = "head" if module is head else "linear"
            subclassed = type(module) is not nn.Linear
            expert = name.rpartition(".")[0] in experts
            layers[name] = Layer(name, kind, weight.shape[0], weight.shape[1], subclassed=subclassed, expert=expert)
        elif isinstance(module, nn.Embedding | nn.EmbeddingBag):
            layers[name] = Layer(name, "embedding", weight.shape[0], weight.shape[1])
        elif type(module).__name__ == "Conv1D":  # by name, so that a plain module does not import transformers
            layers[name] = Layer(name, "linear", weight.shape[1], weight.shape[0], transposed=True)
    return layers


def commonest(by_layer: Mapping[str, Value], layers: Mapping[str, Layer]) -> Value:
    """Returns the commonest of the layers' values, counting each layer by its number of weights."""
    weights: Counter[Value] = Counter()
    for name, value in by_layer.items():
        weights[value] += layers[name].rows * layers[name].columns
    return weights.most_common(1)[0][0]


def qualified(parent: str, child: str) -> str:
    return f"{parent}.{child}" if parent and child else parent or child


def is_within(name: str, parent: str) -> bool:
    return not parent or name == parent or name.startswith(f"{parent}.")


def fused_sets(names: Iterable[str], fused: Sequence[tuple[str, ...]]) -> list[list[str]]:
    """Groups the layers that a loader fuses, such as q, k and v, since they must share a scheme."""
    sets: dict[object, list[str]] = {}
    for name in names:
        parent, _, leaf = name.rpartition(".")
        siblings = next((siblings for siblings in fused if leaf in siblings), leaf)
        sets.setdefault((parent, siblings), []).append(name)
    return list(sets.values())
