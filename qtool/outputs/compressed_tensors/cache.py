"""Finds the attention modules that get scales for an FP8 KV cache."""

from qtool.model.layers import is_within
from qtool.model.serving import cache_keyword
from qtool.model.structure.skeleton import Skeleton
from qtool.outputs.vllm import WITHOUT_CACHE_SCALES

_PROJECTIONS = ("k_proj", "v_proj", "qkv_proj", "kv_b_proj")


def cached_modules(outline: Skeleton) -> dict[str, str]:
    """Maps each attention module for which compressed-tensors expects KV cache scales to its checkpoint name."""
    from compressed_tensors.quantization.lifecycle.initialize import is_cached_attention_module

    found = {}
    for name, module in outline.model.named_modules():
        if is_cached_attention_module(module):
            layer = next(f"{name}.{part}.weight" for part in _PROJECTIONS if f"{name}.{part}.weight" in outline.stored)
            found[name] = outline.stored[layer].rsplit(".", 2)[0]
    return found


def objection(outline: Skeleton) -> str | None:
    if not outline.continues_text:
        return "it is not a causal language model"
    if outline.model.config.get_text_config().model_type in WITHOUT_CACHE_SCALES:
        return "vLLM would refuse them in this architecture"
    if not (names := cached_modules(outline)):
        return "loaders find no attention with a k_proj or a qkv_proj in it"
    for name in names:
        module = outline.model.get_submodule(name)
        if hasattr(module, "kv_b_proj"):
            return "it uses MLA, where vLLM caches the latent and transformers the keys and values; no scale suits both"
        is_in_a_block = any(is_within(name, block) for block in outline.blocks)
        if not is_in_a_block or not cache_keyword(module):
            return f"text does not reach a cache through {name}"
    return None
