"""Provides the base of all packed modules: a weight that stays packed through moves, copies and saves."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from qtool.common.errors import InputError
from qtool.model.layers import Layer
from qtool.numeric.packed import Packed

Parts = dict[str, Tensor]
_UNCHANGEABLE = "A packed weight cannot be changed in place. Change the float module, and quantize again."


class PackedWeight(nn.Module):
    """Holds a quantized weight, arranged for this machine's kernels but always saved and moved in portable form."""

    blank: Tensor

    def __init__(self, packed: Packed, layer: Layer, dtype: torch.dtype) -> None:
        nn.Module.__init__(self)  # and not that of nn.Linear, which a subclass also is
        self.format = packed.format
        self.layer = layer
        # Holds nothing, and follows `.to()`: the dtype and device to compute in.
        self.register_buffer("blank", packed.parts["codes"].new_empty(0, dtype=dtype), persistent=False)
        self._held: list[str] = []
        self._hold(self._arranged(packed.parts))

    @property
    def weight(self) -> Tensor:
        """A float view of the weight for code that reads it directly. It is dequantized on every use."""
        return _DecodedOnUse(self)

    @property
    def packed(self) -> Packed:
        return Packed(self.format, self.layer.columns, self._portable())

    def decode(self) -> Tensor:
        """Returns the dequantized [rows, columns] weight in the module's dtype."""
        if self.blank.is_meta:
            return self.blank.new_empty(self.layer.rows, self.layer.columns)
        return self.packed.decode().to(self.blank.dtype)

    def become_float(self, weight: Tensor) -> None:
        """Turns the module into a float one with this weight. peft merges an adapter by assigning to `weight.data`."""
        raise InputError(_UNCHANGEABLE)

    def _arranged(self, parts: Parts) -> Parts:
        """Converts the portable codes and scales into the buffers that this device computes from."""
        return parts

    def _portable(self) -> Parts:
        return {name: self.get_buffer(name) for name in self._held}

    def _hold(self, buffers: Parts) -> None:
        for name in self._held:
            delattr(self, name)
        self._held = list(buffers)
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer.contiguous(), persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        target = fn(self.blank)
        changes = (target.device, target.dtype) != (self.blank.device, self.blank.dtype)
        parts = self._portable() if changes else {name: self.get_buffer(name) for name in self._held}
        self._hold({})
        super()._apply(fn, recurse)
        if changes:  # only the device is applied: a cast would round the scales, and so change the weights
            parts = self._arranged({name: _moved(part, target.device) for name, part in parts.items()})
        self._hold(parts)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: part.contiguous() for name, part in self._portable().items()})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, local_metadata: Any, *args: Any) -> None:
        _, missing, _, errors = args
        expected = Packed.empty(self.format, self.layer.rows, self.layer.columns, torch.device("meta")).parts
        found = {name: state_dict[prefix + name] for name in expected if prefix + name in state_dict}
        others = {key: value for key, value in state_dict.items() if key.removeprefix(prefix) not in found}
        super()._load_from_state_dict(others, prefix, local_metadata, *args)
        missing += [prefix + name for name in expected if name not in found]
        faults = [
            f"{prefix}{name} is {part.dtype} {list(part.shape)}, which does not fit {self.format}"
            for name, part in found.items()
            if (part.shape, part.dtype) != (expected[name].shape, expected[name].dtype)
        ]
        errors += faults
        if len(found) == len(expected) and not faults:
            if local_metadata.get("assign_to_params_buffers"):
                self.blank = found["codes"].new_empty(0, dtype=self.blank.dtype)
            self._hold(self._arranged({name: part.to(self.blank.device, copy=True) for name, part in found.items()}))

    def __getstate__(self) -> dict[str, Any]:
        parts = self._portable()
        return super().__getstate__() | {"_buffers": {"blank": self.blank, **parts}, "_held": list(parts)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._hold(self._arranged({name: self.get_buffer(name) for name in self._held}))

    def extra_repr(self) -> str:
        return f"{self.layer.rows}x{self.layer.columns}, {self.format}"


def _moved(part: Tensor, device: torch.device) -> Tensor:
    """Moves a tensor to a device. A meta tensor, as in `to_empty`, has no data and becomes zeros."""
    return torch.zeros_like(part, device=device) if part.is_meta else part.to(device)


class _DecodedOnUse(Tensor):
    """A tensor that dequantizes only when computed with, since much code asks a weight just for its dtype or device."""

    _owner: PackedWeight
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, owner: PackedWeight) -> "_DecodedOnUse":
        shape = (owner.layer.rows, owner.layer.columns)[:: -1 if owner.layer.transposed else 1]
        weight = Tensor._make_wrapper_subclass(cls, shape, dtype=owner.blank.dtype, device=owner.blank.device)
        weight._owner = owner
        return weight

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func._schema.is_mutable and isinstance(args[0], cls):
            raise InputError(_UNCHANGEABLE)
        args, kwargs = tree_map_only(cls, cls._decoded, (args, kwargs or {}))
        return func(*args, **kwargs)

    @property
    def data(self) -> Tensor:
        return self._decoded()

    @data.setter
    def data(self, weight: Tensor) -> None:
        self._owner.become_float(weight)

    def _decoded(self) -> Tensor:
        return self._owner.layer.oriented(self._owner.decode()).contiguous()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._decoded())
