"""States what vLLM 0.35 requires of the layouts that it reads. `tests/consumers` checks this against its loader."""

import re
from collections.abc import Iterable, Mapping

from qtool.model.layers import Layer, fused_sets
from qtool.model.structure.skeleton import Skeleton
from qtool.numeric.format import GROUP_SIZES, Format
from qtool.numeric.integer import Integer
from qtool.outputs import vllm_ranks
from qtool.outputs.loader import Loader
from qtool.outputs.vllm_models import class_objection

TESTED_FAMILIES = (
    "llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3", "phi3", "granite", "lfm2", "qwen3_5",
    "qwen3_moe", "mixtral", "deepseek_v3", "glm4_moe", "llama4_text", "granitemoe", "gemma4_text",
)  # fmt: skip

PACKED_EMBEDDINGS = ("llama", "mistral", "granite", "qwen3", "qwen3_moe", "deepseek_v3", "gemma3_text", "gemma4_text")
"""The text model types whose vLLM classes accept a quantized embedding."""

WITHOUT_CACHE_SCALES = ("lfm2", "lfm2_moe")
"""The model types whose attention has no KV cache scales in vLLM."""

_NEED_BFLOAT16 = ("gemma2", "gemma3_text", "gemma4_text", "glm4")
"""The text model types that overflow in fp16, and so cannot run on Turing GPUs, which have no bf16."""
_EXPERT_FP8_PAIRS = {(False, "fp8-token"), (False, "fp8-group"), (True, "fp8-static")}
"""The FP8 schemes that vLLM accepts for MoE experts, as (has one scale per tensor, activation format)."""
_QKV = ("q_proj", "k_proj", "v_proj")
_FUSED = (
    _QKV, ("gate_proj", "up_proj", "dense_h_to_4h"), ("w1", "w3"), ("query", "key", "value"), ("fc1", "fc3"),
    ("q_a_proj", "kv_a_proj_with_mqa"), ("in_proj_qkv", "in_proj_z"), ("in_proj_b", "in_proj_a"),
    ("wq_a", "wkv", "wgate"), ("wq", "wk", "wv", "weights_proj"), ("wq_du", "wk_dv", "wv_dv", "wr_du"),
    ("key_proj", "value_proj"), ("input_mix_weight_down", "block_inject_weight"),
)  # fmt: skip
_FUSED_WITH_QKV = {
    "olmo_hybrid": ("g_proj",),
    "bailing": ("b_proj",),
    "kimi_k3": ("b_proj", "f_a_proj"),
    "glm5_next": ("b_proj", "f_a_proj", "g_a_proj"),
    "beam": ("output_gate_proj",),
    "ricursive": ("g_proj",),
}
"""Maps a prefix of the model type to the extra projections that vLLM fuses with Q, K and V."""

_GENERATIONS = {7.5: "Turing (T4)", 8.0: "Ampere (A100)", 8.9: "Ada (L4) and Hopper (H100)", 10.0: "Blackwell (B200)"}
_NATIVE_FROM = {"fp8-token": 8.9, "fp8-static": 8.9, "fp8-group": 8.9, "nvfp4": 10.0, "mxfp4": 10.0, "mxfp8": 10.0}
"""Maps an activation format to the first compute capability that runs it. Older GPUs leave activations float."""


def fused_layers(skeleton: Skeleton) -> tuple[tuple[str, ...], ...]:
    """Returns the sets of sibling layers that vLLM fuses into one matrix, and that must therefore share a format."""
    model_type = skeleton.model.config.get_text_config().model_type
    own = [(*_QKV, *more) for start, more in _FUSED_WITH_QKV.items() if model_type.startswith(start)]
    return (*own, *_FUSED)


def mtp_patterns(skeleton: Skeleton, tensors: Iterable[str]) -> tuple[str, ...]:
    """Returns `ignore` patterns for the MTP layers, which stay float though vLLM loads them under the same config."""
    found = {}
    for name in tensors:
        prefix = re.match(r"((model\.)?mtp(_layers)?|model\.(language_model\.)?layers\.(?P<block>\d+))(?=\.)", name)
        if prefix and (prefix["block"] is None or int(prefix["block"]) >= len(skeleton.blocks)):
            found[prefix[0]] = True
    loaded = tuple(skeleton.stored.values())
    unloaded = (prefix for prefix in found if not any(name.startswith(f"{prefix}.") for name in loaded))
    return tuple(rf"re:^{re.escape(prefix)}\..*" for prefix in unloaded)


def takes_packed_embedding(outline: Skeleton, name: str) -> bool:
    """Returns whether vLLM loads this embedding quantized. It must be untied, and vLLM must be able to target it."""
    is_known = outline.model.config.get_text_config().model_type in PACKED_EMBEDDINGS and not outline.is_remote
    is_named_there = not outline.towers or outline.model.config.model_type in ("gemma3", "gemma4")
    is_of_the_text = name.rpartition(".")[2].startswith("embed_tokens")
    return is_known and is_named_there and is_of_the_text and f"{name}.weight" not in outline.tied_keys


def objection(skeleton: Skeleton, formats: Mapping[str, Format]) -> str | None:
    """Returns why vLLM would refuse a compressed-tensors folder, or None."""
    if why := class_objection(skeleton):
        return why
    for name, format in formats.items():
        if why := _layer_objection(skeleton.layers[name], format):
            return why
    of_experts = {formats.get(name) for name, layer in skeleton.layers.items() if layer.expert}
    family = skeleton.model.config.get_text_config().model_type
    if len(of_experts) > 1:
        return "vLLM needs the experts all in one scheme"
    if family == "bloom" and not all(map(_has_only_rows, formats.values())):
        return "vLLM reorders the rows of every tensor in BLOOM's attention, which spoils packed or grouped ones"
    if not skeleton.loader_stacks_experts and family not in TESTED_FAMILIES:
        return "vLLM is not known to take this architecture's experts one by one"
    for names in fused_sets(formats, fused_layers(skeleton)):
        if any(skeleton.layers[name].rows % formats[name].group_rows for name in names[:-1]):
            return f"vLLM joins {names[0]} to its siblings, and the blocks do not divide its outputs"
    for name, format in formats.items():
        if any(rows % format.group_rows for rows in vllm_ranks.joined_parts(skeleton, skeleton.layers[name])[:-1]):
            return f"vLLM loads {name} in parts, and the blocks do not divide them"
    return None


def loader(
    skeleton: Skeleton, formats: Mapping[str, Format], *, kv_cache: bool = False, is_tried: bool = True
) -> Loader:
    config = skeleton.model.config
    distinct = set(formats.values())
    is_known = config.model_type in TESTED_FAMILIES and skeleton.continues_text and not skeleton.is_remote
    is_tried = is_tried and is_known and all(map(is_tested, distinct))
    claims = [("loads it", is_tried)]
    needs_bfloat16 = config.get_text_config().model_type in _NEED_BFLOAT16
    needs_ampere = kv_cache or needs_bfloat16 or any(format.name in ("mxfp4", "mxfp8") for format in distinct)
    least = 8.0 if needs_ampere else 7.5
    command = "vllm serve {folder}"
    int8_inputs = {format.bits for format in distinct if format.inputs and format.inputs.name == "int8-token"}
    most = 9.0 if 8 in int8_inputs else None
    cards = f"{_GENERATIONS[least]} to Hopper (H100), since its int8 kernel fails on Blackwell"
    claims.append((f"needs a GPU from {cards}" if most else f"needs {_GENERATIONS[least]} or a later GPU", False))
    if native := max((_NATIVE_FROM.get(format.inputs.name, 0) for format in distinct if format.inputs), default=0):
        claims.append((f"rounds the inputs from {_GENERATIONS[native]} on, and leaves them float before", False))
    if 4 in int8_inputs:
        claims.append(("leaves the inputs in 16 bits by default, and rounds them with --linear-backend humming", False))
        command += " --linear-backend humming"
    if kv_cache:
        claims.append(("turns its FP8 cache on by itself", False))
    counts = vllm_ranks.possible(skeleton, formats)
    claims.append((f"takes a tensor-parallel size of {', '.join(map(str, counts))}", False))
    return Loader(claims, command, least, counts[-1], most)


def is_tested(format: Format) -> bool:
    """Returns whether `tests/consumers` loads a folder with this number format in vLLM."""
    if not isinstance(format, Integer):
        return True
    return format.group_size in (None, *GROUP_SIZES) and (format.bits == 4 or (format.bits == 8 and format.symmetric))


def _has_only_rows(format: Format) -> bool:
    """Returns whether every stored tensor of a layer in this format has one row for each output."""
    return format.bits == 8 and format.inputs is not None and format.inputs.name in ("fp8-token", "int8-token")


def _layer_objection(layer: Layer, format: Format) -> str | None:
    if format.name == "fp8" and format.group_size and not format.inputs:
        return "vLLM takes FP8 weights in blocks only where 128 divides every layer's inputs, and never in groups"
    if layer.expert and format.group_rows > 1 and layer.rows % format.group_rows:
        return "vLLM needs the blocks to divide each expert's width"
    is_fp8_expert = layer.expert and format.name == "fp8"
    if is_fp8_expert and (format.shares_a_scale, format.inputs and format.inputs.name) not in _EXPERT_FP8_PAIRS:
        return "vLLM takes FP8 experts by channel with inputs by token, by tensor with static inputs, or in blocks"
    if layer.expert and isinstance(format, Integer) and format.inputs and format.bits != 8:
        return "vLLM has no GPU kernel for 4-bit experts with int8 inputs"
    return None
