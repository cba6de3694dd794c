"""Where transformers would get a model wrong, although the layout can hold each of its layers."""

from collections.abc import Mapping

import torch
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

from qtool.model.architecture import stock_twin
from qtool.model.skeleton import Skeleton
from qtool.numeric.format import Format
from qtool.outputs.layout import Layout


def loader_objection(skeleton: Skeleton, formats: Mapping[str, Format], layout: Layout) -> str | None:
    for kind in {type(module).__name__ for module in skeleton.model.modules()} & set(MODULES_TO_PATCH_FOR_QUANTIZATION):
        if layout.name in MODULES_TO_PATCH_FOR_QUANTIZATION[kind]["quantization_methods"]:
            return f"transformers would swap {kind} for a module with other weights"
    of_experts = {formats.get(name) for name, layer in skeleton.layers.items() if layer.expert}
    if of_experts and not skeleton.loader_stacks_experts:
        return "transformers takes this architecture's experts only as float stacks"
    if of_experts and (None in of_experts or len(of_experts) > 1):
        return "transformers needs every expert quantized, and all in one scheme"
    dense = {name: number for name, number in formats.items() if not skeleton.layers[name].expert}
    renamed = [name for name, number in dense.items() if "weight" not in layout.specs(skeleton.layers[name], number)]
    if renamed and _initialization_needs(skeleton, renamed):
        return "transformers fails to load this architecture once its layers have no `weight`"
    return None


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
