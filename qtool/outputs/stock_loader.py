"""Finds models that transformers would load wrongly, even though the layout can store each of their layers."""

from collections.abc import Mapping

import torch

from qtool.model.structure.architecture import stock_twin
from qtool.model.structure.skeleton import Skeleton
from qtool.numeric.format import Format

_READ_DIRECTLY = {
    "BambaMixer": ("out_proj",),
    "BloomAttention": ("dense",),
    "BloomMLP": ("dense_4h_to_h",),
    "DisentangledSelfAttention": ("in_proj",),
    "FalconH1Mixer": ("out_proj",),
    "FalconMambaMixer": ("dt_proj", "out_proj", "x_proj"),
    "Gemma3nTextAltUp": ("correction_coefs", "prediction_coefs"),
    "GraniteMoeHybridMambaLayer": ("out_proj",),
    "JambaMambaMixer": ("dt_proj", "out_proj", "x_proj"),
    "LSHSelfAttention": ("query_key", "value"),
    "LongcatFlashTopkRouter": ("classifier",),
    "Mamba2Mixer": ("out_proj",),
    "MambaMixer": ("dt_proj", "out_proj", "x_proj"),
    "NemotronHMamba2Mixer": ("out_proj",),
    "TDNNLayer": ("kernel",),
    "WavLMAttention": ("k_proj", "out_proj", "q_proj", "v_proj"),
    "Zamba2MambaMixer": ("out_proj",),
}
"""Maps modules of transformers 5.27 to the child layers whose `weight` they read without calling the layer."""


def objection(skeleton: Skeleton, formats: Mapping[str, Format], quant_method: str) -> str | None:
    """Returns why transformers could not load this model's quantized MoE experts, in whichever layout, or None."""
    if has_plain_experts(skeleton, quant_method):
        return None
    if not skeleton.loader_stacks_experts:
        return "transformers takes this architecture's experts only as float stacks"
    of_experts = {formats.get(name) for name, layer in skeleton.layers.items() if layer.expert}
    if None in of_experts or len(of_experts) > 1:
        return "transformers needs every expert quantized, and all in one scheme"
    return None


def has_plain_experts(skeleton: Skeleton, quant_method: str) -> bool:
    """Returns whether transformers, loading this layout, replaces stacked MoE experts with separate linear layers."""
    from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION as SWAPS

    kinds = {type(module).__name__ for module in skeleton.model.modules()} & set(SWAPS)
    return any(quant_method in SWAPS[kind]["quantization_methods"] for kind in kinds)


def is_read_directly(skeleton: Skeleton, layer: str) -> bool:
    parent, _, leaf = layer.rpartition(".")
    holder = skeleton.model.get_submodule(parent)
    if not getattr(holder, "slow_but_exact", True):  # BLOOM reads them only under that switch
        return False
    return leaf in _READ_DIRECTLY.get(type(holder).__name__, ())


def initializer_reads(skeleton: Skeleton, layers: list[str]) -> bool:
    """Returns whether the weight initializer, which transformers runs after loading, reads a weight now packed."""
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
