"""Where transformers would get a model wrong, although the layout can hold each of its layers."""

import inspect
import re
from collections.abc import Mapping
from functools import cache

import torch
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

from qtool.model.architecture import stock_twin
from qtool.model.skeleton import Skeleton
from qtool.numeric.format import Format
from qtool.outputs.bitsandbytes import Bitsandbytes
from qtool.outputs.compressed_tensors import CompressedTensors
from qtool.outputs.layout import Layout


def loader_objection(skeleton: Skeleton, formats: Mapping[str, Format], layout: Layout) -> str | None:
    for kind in {type(module).__name__ for module in skeleton.model.modules()} & set(MODULES_TO_PATCH_FOR_QUANTIZATION):
        if layout.name in MODULES_TO_PATCH_FOR_QUANTIZATION[kind]["quantization_methods"]:
            return f"transformers would swap {kind} for a module with other weights"
    if isinstance(layout, Bitsandbytes) and (
        name := next((n for n in formats if _is_read_directly(skeleton, n)), None)
    ):
        return f"the model's code reads a weight that bitsandbytes keeps packed ({name})"
    of_experts = {formats.get(name) for name, layer in skeleton.layers.items() if layer.expert}
    if of_experts and not skeleton.loader_stacks_experts:
        return "transformers takes this architecture's experts only as float stacks"
    if of_experts and (None in of_experts or len(of_experts) > 1):
        return "transformers needs every expert quantized, and all in one scheme"
    of_others = {number for name, number in formats.items() if not skeleton.layers[name].expert}
    if len(of_others) > 1 and needs_unpacking(skeleton, formats, layout):
        return "transformers must unpack this architecture as it loads, and then takes only one scheme"
    return None


def needs_unpacking(skeleton: Skeleton, formats: Mapping[str, Format], layout: Layout) -> bool:
    """transformers unpacks at the first forward pass unless the config says otherwise. For some that is too late."""
    if not isinstance(layout, CompressedTensors):
        return False
    dense = {name: number for name, number in formats.items() if not skeleton.layers[name].expert}
    renamed = [name for name, number in dense.items() if "weight" not in layout.specs(skeleton.layers[name], number)]
    # An encoder is often called directly, by `generate` or sentence-transformers, which skips the hook that unpacks.
    return bool(renamed) and (not skeleton.continues_text or _initialization_needs(skeleton, renamed))


def _is_read_directly(skeleton: Skeleton, layer: str) -> bool:
    """From the code of the module that holds it, since a plan runs nothing."""
    parent, _, leaf = layer.rpartition(".")
    code = _code_of(type(skeleton.model.get_submodule(parent)))  # type: ignore[arg-type]
    if "slow_but_exact" in code and not getattr(skeleton.model.config, "slow_but_exact", False):
        return False  # BLOOM reads them only under that switch
    return bool(re.search(rf"self\.{leaf}\.weight\b(?!\.(dtype|device)|, torch\.Tensor)", code))


@cache
def _code_of(kind: type) -> str:
    methods = (member for name, member in vars(kind).items() if inspect.isfunction(member) and "init" not in name)
    return "".join(map(inspect.getsource, methods)) if "modeling" in kind.__module__ else ""


def _initialization_needs(skeleton: Skeleton, layers: list[str]) -> bool:
    """The loader ends by running the model's own initializer, which may reach for a weight that is now packed."""
    twin = stock_twin(skeleton.model, torch.float32)
    for name in layers:
        del twin.get_submodule(name).weight
    for module in twin.modules():
        module._is_hf_initialized = False
    for parameter in twin.parameters():
        parameter._is_hf_initialized = True
    try:
        twin.initialize_weights()
    except AttributeError as error:
        return "'weight'" in str(error)
    except (RuntimeError, NotImplementedError):  # it computes with values, which meta tensors lack
        pass
    return False
