"""Simulates the activation and KV cache quantization that an inference server applies at run time."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from qtool.common.errors import InputError
from qtool.numeric.cache_formats import CacheFormat
from qtool.numeric.format import Format, InputFormat
from qtool.numeric.input_formats import FP8_STATIC

CacheFilter = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class InputRounding:
    format: InputFormat
    scale: float | None = None

    def attach(self, module: nn.Module) -> RemovableHandle:
        return module.register_forward_pre_hook(self._round)

    def _round(self, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return self.format.round(args[0], self.scale), *args[1:]


@dataclass(frozen=True)
class CacheRounding:
    key_scale: float
    value_scale: float

    def attach(self, module: nn.Module) -> RemovableHandle:
        return filter_cache(module, self._round)

    def _round(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        return FP8_STATIC.round(keys, self.key_scale), FP8_STATIC.round(values, self.value_scale)


@dataclass(frozen=True, eq=False)
class CacheTypeRounding:
    """Rounds keys and values to one of llama.cpp's or mlx-lm's cache types, which store no scales in the model."""

    format: CacheFormat
    key_order: Tensor | None = None
    """The order in which the loader has a head's key channels, if that is not the model's."""

    def attach(self, module: nn.Module) -> RemovableHandle:
        return filter_cache(module, self._round)

    def _round(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        order = torch.arange(keys.shape[-1]) if self.key_order is None else self.key_order
        order = order.to(keys.device)
        rounded_keys = self.format.rounded(keys[..., order].float(), are_keys=True)[..., order.argsort()]
        return rounded_keys.to(keys.dtype), self.format.rounded(values.float(), are_keys=False).to(values.dtype)


RunTimeRounding = InputRounding | CacheRounding | CacheTypeRounding
Serving = Mapping[str, RunTimeRounding]
"""The run-time quantization of activations or of the KV cache, by layer or attention module name."""


def dynamic_roundings(formats: Mapping[str, Format]) -> Serving:
    """Returns the activation quantizers of the layers whose input scales are dynamic, and so need no calibration."""
    inputs = {name: format.inputs for name, format in formats.items() if format.inputs}
    return {name: InputRounding(format) for name, format in inputs.items() if not format.is_static}


@contextmanager
def served(module: nn.Module, name: str, serving: Serving) -> Iterator[None]:
    """Quantizes a module's activations and KV cache inside the `with` block. `name` is its name in the model."""
    with ExitStack() as hooks:
        for target, rounding in serving.items():
            hooks.enter_context(rounding.attach(module.get_submodule(target.removeprefix(name).removeprefix("."))))
        yield


def serve(model: nn.Module, serving: Serving) -> None:
    """Installs permanent hooks that quantize a model's activations and KV cache as a server would."""
    for name, rounding in serving.items():
        rounding.attach(model.get_submodule(name))


def filter_cache(attention: nn.Module, change: CacheFilter) -> RemovableHandle:
    """Hooks an attention module so that its keys and values pass through `change`, with or without a KV cache."""
    keyword = cache_keyword(attention)
    assert keyword
    return attention.register_forward_pre_hook(partial(_swap_cache, keyword, change), with_kwargs=True)


def cache_keyword(attention: nn.Module) -> str | None:
    """Returns the name of an attention module's KV cache argument, which varies within transformers."""
    parameters = inspect.signature(type(attention).forward).parameters
    return next((name for name in ("cache", "past_key_values", "past_key_value") if name in parameters), None)


def _swap_cache(keyword: str, change: CacheFilter, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    return args, kwargs | {keyword: _FilteredCache(change, kwargs.get(keyword))}


class _NeedsARealCache(InputError, AttributeError):
    """Raised when attention needs more than the stand-in KV cache offers. `hasattr` probes still just get False."""


class _FilteredCache:
    def __init__(self, change: CacheFilter, cache: Any) -> None:
        self._change = change
        self._cache = cache

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        changed = self._change(keys, values)
        return changed if self._cache is None else self._cache.update(*changed, *args, **kwargs)

    def get_seq_length(self, *args: Any, **kwargs: Any) -> Any:
        return 0 if self._cache is None else self._cache.get_seq_length(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if self._cache is None:
            raise _NeedsARealCache(f"Cannot simulate an fp8 KV cache: the model reads its `{name}`. Drop --kv-cache.")
        return getattr(self._cache, name)
