"""Speeds up an evaluation's matrix products, with bf16 and shared prefixes. The residual stream stays fp32."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from qtool.common.devices import calibration_dtype
from qtool.model.block import Block, Call
from qtool.model.intercept import replaced_forwards
from qtool.model.serving import CacheTypeRounding
from qtool.model.streaming.stream import Stream
from qtool.model.structure.skeleton import Skeleton
from qtool.numeric.products import attention
from qtool.outputs.written import Written

_LEAST_WIDTH = 512  # a narrower model gains little from bf16
_ROUTER_WIDTH = 128  # a layer up to this width may be a router, whose choices bf16 would flip
_MOST_BITS = 4
_EXACT_LOGITS = 32
QUERIES_AT_ONCE = 1024


class SharedPrefixes(NamedTuple):
    """The distinct prefixes in a batch. A causal model computes the same values wherever a prefix recurs."""

    distinct: Tensor
    """The index of one token that ends each distinct prefix, counted across the rows."""
    sources: Tensor
    """For each token, as [rows, length], the entry of `distinct` that has its values."""

    @classmethod
    def of(cls, rows: Sequence[list[int]]) -> Self:
        """Finds the prefixes of sequences that are padded on the right. The padding takes any values."""
        length = max(map(len, rows))
        nodes: dict[tuple[int, int], int] = {}
        distinct: list[int] = []
        sources = []
        for row, ids in enumerate(rows):
            path = [-1]
            for place, token in enumerate(ids):
                path.append(nodes.setdefault((path[-1], token), len(nodes)))
                if len(nodes) > len(distinct):
                    distinct.append(row * length + place)
            sources.append(path[1:] + path[-1:] * (length - len(ids)))
        return cls(torch.tensor(distinct), torch.tensor(sources))


def product_dtype(models: Sequence[Written[Skeleton]], device: torch.device) -> torch.dtype:
    """Returns bf16 if the device has it and every model's rounding errors dwarf bf16's, and otherwise fp32."""
    return calibration_dtype(device) if all(map(_is_coarse, models)) else torch.float32


def _is_coarse(written: Written[Skeleton]) -> bool:
    """True if most weights of the blocks are in wide layers of few bits, and no activation is quantized."""
    skeleton = written.outline
    inside = skeleton.shapes.keys() - skeleton.outer_keys
    sizes = {key: torch.Size(skeleton.shapes[key]).numel() for key in inside}
    few_bits = (layer for layer, format in written.packed.values() if format.bits <= _MOST_BITS)
    wide = (layer for layer in few_bits if min(layer.rows, layer.columns) >= _LEAST_WIDTH)
    has_stored_roundings = any(not isinstance(each, CacheTypeRounding) for each in skeleton.serving.values())
    return not has_stored_roundings and 2 * sum(sizes.get(layer.weight_key, 0) for layer in wide) > sum(sizes.values())


class FastBlock:
    """A block that runs in fp32, but for attention, MLPs and other linear layers, which compute in `dtype`."""

    def __init__(self, block: Block, dtype: torch.dtype) -> None:
        self.block = block.to(torch.float32)
        self._dtype = dtype
        self._layers = [module for module in block.module.modules() if type(module) is nn.Linear]
        self._mlps = list(filter(_is_plain_mlp, block.module.modules()))
        self._narrowed: dict[nn.Linear, Tensor] = {}

    def run(self, call: Call, shared: SharedPrefixes | None = None) -> Any:
        """Runs the block on arguments that it may change. MLPs and linear layers compute each `shared` prefix once."""
        with (
            replaced_forwards({layer: partial(self._product, layer, shared) for layer in self._layers}),
            replaced_forwards({mlp: partial(self._mlp, mlp.forward, shared) for mlp in self._mlps}),
            _LeanAttention(self._dtype),
        ):
            return self.block.run_once(call)

    def _mlp(
        self, forward: Callable[[Tensor], Tensor], shared: SharedPrefixes | None, *args: Any, **named: Any
    ) -> Tensor:
        (input,) = *args, *named.values()
        return _once_for_each_prefix(lambda rows: forward(rows.to(self._dtype)), shared, input)

    def _product(self, layer: nn.Linear, shared: SharedPrefixes | None, input: Tensor) -> Tensor:
        if layer not in self._narrowed:
            is_wide = min(layer.weight.shape) > _ROUTER_WIDTH
            self._narrowed[layer] = layer.weight.to(self._dtype) if is_wide else layer.weight
        weight = self._narrowed[layer]
        output = _once_for_each_prefix(lambda rows: nn.functional.linear(rows.to(weight.dtype), weight), shared, input)
        return output if layer.bias is None else output.add_(layer.bias)


def _once_for_each_prefix(by_token: Callable[[Tensor], Tensor], shared: SharedPrefixes | None, input: Tensor) -> Tensor:
    """Returns `by_token(input)` in the input's dtype, for a function that treats each token alone."""
    # In a square batch, a model that puts the position first would go unnoticed.
    if not shared or input.shape[:-1] != shared.sources.shape or len(input) == input.shape[1]:
        return by_token(input).to(input.dtype)
    rows = input.flatten(0, 1).index_select(0, shared.distinct.to(input.device))
    return nn.functional.embedding(shared.sources.to(input.device), by_token(rows[None])[0]).to(input.dtype)


def _is_plain_mlp(module: nn.Module) -> bool:
    """True for a gated MLP of transformers' own that takes one tensor, and has no weights but its linear layers'."""
    kind = type(module)
    if not (kind.__name__.endswith("MLP") and kind.__module__.startswith("transformers.models.")):
        return False
    in_layers = {id(each) for child in module.children() if type(child) is nn.Linear for each in child.parameters()}
    has_others = any(id(each) not in in_layers for each in (*module.parameters(), *module.buffers()))
    is_gated = hasattr(module, "input_linear") or hasattr(module, "down_proj")
    return is_gated and not has_others and len(inspect.signature(module.forward).parameters) == 1


class _LeanAttention(TorchFunctionMode):
    """A torch function mode that computes plain causal attention in `dtype`, and any long attention in parts."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        options = kwargs or {}
        if func is not nn.functional.scaled_dot_product_attention or len(args) != 3:
            return func(*args, **options)
        query, key, value = args
        is_plain = options.get("is_causal") and options.get("attn_mask") is None
        if is_plain and self._dtype != torch.float32:
            centred = key - key.mean(-2, keepdim=True)  # softmax ignores this, and smaller scores round better
            return attention(*(each.to(self._dtype) for each in (query, centred, value)), **options).to(query.dtype)
        # A CPU's kernel holds no scores, but it widens a mask to floats.
        if query.shape[-2] <= QUERIES_AT_ONCE or query.shape[-2] != key.shape[-2] or (is_plain and query.is_cpu):
            return func(*args, **options)
        return _attention_in_parts(query, key, value, options)


def _attention_in_parts(query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
    positions = torch.arange(query.shape[-2], device=query.device)
    given = options.get("attn_mask")
    parts = []
    for start in range(0, len(positions), QUERIES_AT_ONCE):
        rows = slice(start, start + QUERIES_AT_ONCE)
        mask = None if given is None else given.expand(*given.shape[:-2], len(positions), -1)[..., rows, :]
        if options.get("is_causal"):
            mask = positions[rows, None] >= positions
        own: dict[str, Any] = options | {"attn_mask": mask, "is_causal": False}
        parts.append(nn.functional.scaled_dot_product_attention(query[..., rows, :], key, value, **own))
    return torch.cat(parts, -2)


@contextmanager
def fast_head(stream: Stream, dtype: torch.dtype) -> Iterator[Block]:
    """Yields the head for `stream.logits`. If it is a wide linear layer, it is held and multiplied in `dtype`."""
    head = stream.head()
    layer = stream.skeleton.model.get_output_embeddings() if stream.has_head_apart else None
    if dtype == torch.float32 or type(layer) is not nn.Linear or min(layer.weight.shape) < _LEAST_WIDTH:
        yield head
        return
    key = f"{stream.skeleton.name_of(layer)}.weight"
    head = head.with_tensors({key: head.tensors[key].to(dtype)})
    with replaced_forwards({layer: partial(_logits, layer)}):
        yield head


def _logits(head: nn.Linear, input: Tensor) -> Tensor:
    """Returns logits from a narrow weight. The largest are computed again in fp32, as bf16 rounds 20 by up to 0.06."""
    logits = nn.functional.linear(input.to(head.weight.dtype), head.weight).float()
    largest = logits.topk(_EXACT_LOGITS, sorted=False).indices
    logits.scatter_(-1, largest, (head.weight[largest] * input[..., None, :]).sum(-1))
    return logits if head.bias is None else logits.add_(head.bias)
