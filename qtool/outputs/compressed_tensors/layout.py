"""Defines which schemes compressed-tensors accepts, which loaders open it, and its `quantization_config`."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import torch

from qtool.common.errors import InputError
from qtool.common.libraries import is_older
from qtool.model.layers import Layer
from qtool.model.structure.skeleton import Skeleton
from qtool.numeric.format import Format
from qtool.numeric.input_formats import FP8_GROUP, FP8_TOKEN
from qtool.numeric.integer import Integer
from qtool.outputs import stock_loader, vllm
from qtool.outputs.codec import Parts
from qtool.outputs.compressed_tensors import cache, in_transformers, schemes, targets
from qtool.outputs.compressed_tensors.tensors import CompressedTensorsCodec
from qtool.outputs.layout import Layout, Planned, refuse_act_order
from qtool.outputs.loader import OPENS, Loader
from qtool.outputs.loader_rules import OWN_LOADING, PACKED, STOCK_LOADING, WIDENED
from qtool.outputs.request import Request
from qtool.outputs.runners import Runner, Vllm
from qtool.outputs.vllm_models import class_objection
from qtool.storage.checkpoint import Checkpoint, main_dtype

_EMBEDDING_BITS = (2, 4, 8)


@dataclass(frozen=True)
class CompressedTensors(CompressedTensorsCodec, Layout[Skeleton]):
    kv_cache: bool = False
    mtp_patterns: tuple[str, ...] = ()

    name = "compressed-tensors"
    loader_package = "compressed_tensors"
    in_memory: ClassVar = {"transformers": WIDENED, "vLLM": PACKED}
    is_for_servers = True
    budget_embeddings = ("head", "embedding")
    packs_embeddings_at_a_cost = True
    budgets_channels = True
    packs_embedding = staticmethod(vllm.takes_packed_embedding)
    runs_for_certain = staticmethod(vllm.is_tested)
    unreadable = staticmethod(schemes.unreadable)

    @classmethod
    def planned(cls, request: Request[Skeleton], formats: Mapping[str, Format]) -> Planned:
        if request.kv_cache and (cause := cache.objection(request.outline)):
            raise InputError(f"qtool cannot give this model scales for an FP8 KV cache: {cause}. Drop --kv-cache.")
        specs = request.source.checkpoint.specs
        return cls(main_dtype(specs), request.kv_cache, vllm.mtp_patterns(request.outline, specs)), dict(formats), []

    @classmethod
    def opened(cls, folder: Path, config: Mapping[str, Any]) -> tuple[Layout, Checkpoint]:
        return cls(kv_cache=bool(config.get("kv_cache_scheme"))), Checkpoint.open(folder)

    def adapted(self, outline: Skeleton, formats: Mapping[str, Format]) -> tuple[dict[str, Format], list[str]]:
        blocks_divide = all(outline.layers[name].columns % 128 == 0 for name in formats)
        adapted = dict(formats)
        notes = {}
        stacks = in_transformers.stacked_formats(outline, formats) and not in_transformers.objection(outline, formats)
        for name, format in formats.items():
            is_expert = outline.layers[name].expert
            float_input_fp8 = schemes.strategy(format) if format.name == "fp8" and not format.inputs else None
            if is_expert and isinstance(format, Integer) and not format.symmetric and stacks:
                adapted[name] = replace(format, symmetric=True)
                notes["Experts are symmetric, since transformers opens no others."] = True
            elif float_input_fp8 == "block" and blocks_divide:
                adapted[name] = replace(format, inputs=FP8_GROUP)
                notes["Inputs are FP8 too, since vLLM takes FP8 blocks in no other way."] = True
            elif float_input_fp8 == "channel" and is_expert:
                adapted[name] = replace(format, inputs=FP8_TOKEN)
                notes["The experts' inputs are FP8 too, since vLLM takes FP8 experts in no other way."] = True
        return adapted, list(notes)

    def objection(self, layer: Layer, format: Format) -> str | None:
        if objection := schemes.objection(format):
            return objection
        if layer.transposed:
            return "transformers would give its Conv1D layers random weights"
        if format.inputs and layer.columns % (format.inputs.group_size or 1):
            return f"groups of {format.inputs.group_size} do not divide its {layer.columns} inputs"
        if format.inputs and format.inputs.is_static and layer.kind == "head":
            return "qtool measures input scales only within the blocks, so leave the head out of the recipe's `layers`"
        is_a_plain_integer = isinstance(format, Integer) and format.symmetric and not format.inputs
        if layer.kind == "embedding" and not (is_a_plain_integer and format.bits in _EMBEDDING_BITS):
            return "vLLM takes a packed embedding only in symmetric integers of 2, 4 or 8 bits"
        return None

    def model_objection(self, outline: Skeleton, formats: Mapping[str, Format]) -> str | None:
        for name in formats:
            if outline.layers[name].kind == "embedding" and not self.packs_embedding(outline, name):
                return f"its loaders take {name} only as floats, because it is tied or because of the architecture"
        adapted, _ = self.adapted(outline, formats)
        if objection := in_transformers.objection(outline, adapted):
            also = vllm.objection(outline, adapted)
            return also and f"{objection}, and {also}"
        dense, _ = outline.split_by_expert(adapted)
        if len(set(dense.values())) > 1 and in_transformers.must_unpack_on_load(outline, dense):
            return "transformers must unpack this architecture as it loads, and then takes only one scheme"
        return None

    def runs_on(self, outline: Skeleton, formats: Mapping[str, Format]) -> dict[str, Loader]:
        loaders = {}
        if not vllm.objection(outline, formats):
            loaders["vllm"] = vllm.loader(outline, formats, kv_cache=self.kv_cache)
        if not in_transformers.objection(outline, formats):
            loaders["transformers"] = in_transformers.loader(outline, formats, kv_cache=self.kv_cache)
        return loaders | {"qtool": OPENS}

    @property
    def kv_cache_name(self) -> str:
        return "fp8" if self.kv_cache else super().kv_cache_name

    def runner(self, outline: Skeleton, formats: Mapping[str, Format], dtype: torch.dtype) -> Runner:
        usual = super().runner(outline, formats, dtype)
        return Vllm(value_bytes=1) if self.kv_cache and isinstance(usual, Vllm) else usual

    def loading_template(self, outline: Skeleton, formats: Mapping[str, Format]) -> str:
        if in_transformers.objection(outline, formats):
            return OWN_LOADING
        is_narrowed = in_transformers.needs_bfloat16(formats)
        return STOCK_LOADING.replace("{arguments}", '{arguments}, dtype="bfloat16"') if is_narrowed else STOCK_LOADING

    def packed_loading_code(self, outline: Skeleton, formats: Mapping[str, Format]) -> str | None:
        _, of_experts = outline.split_by_expert(formats)
        rounds_more = self.kv_cache or any(format.inputs for format in formats.values())
        if rounds_more or of_experts or in_transformers.objection(outline, formats):
            return None
        return None if in_transformers.must_unpack_on_load(outline, formats) else "import qtool.packed"

    def installed_loader_fault(self, outline: Skeleton, formats: Mapping[str, Format]) -> str | None:
        dense, _ = outline.split_by_expert(formats)
        packed = [name for name, format in dense.items() if "pack" in schemes.container(format)]
        if is_older("transformers", "5.27") and stock_loader.initializer_reads(outline, packed):
            return "The installed transformers may unpack this architecture too late to open it. Upgrade to 5.27."
        is_asymmetric = any(isinstance(format, Integer) and not format.symmetric for format in dense.values())
        if is_older("compressed-tensors", "0.21") and is_asymmetric:
            return "The installed compressed-tensors may fail to load asymmetric integers. Upgrade to 0.21."
        return None

    def cautions(self, outline: Skeleton, formats: Mapping[str, Format]) -> list[str]:
        if objection := in_transformers.objection(outline, formats):
            return [f"The result is for vLLM and `qtool.load`. It makes transformers stop with an error: {objection}."]
        if objection := class_objection(outline):
            return [f"The result is not for vLLM: {objection}."]
        if objection := vllm.objection(outline, formats):
            return [f"vLLM will not load the result: {objection}. For vLLM, try --method fp8-dynamic or w8a8."]
        if any(format.bits not in (4, 8) for format in formats.values()):
            return ["Integers of other than 4 and 8 bits load in transformers, and are untried in vLLM."]
        return []

    def cached_modules(self, outline: Skeleton) -> dict[str, str]:
        return cache.cached_modules(outline) if self.kv_cache else {}

    def describe(self, formats: Mapping[str, Format], outline: Skeleton) -> dict[str, Any]:
        from compressed_tensors.quantization import QuantizationConfig

        groups = targets.config_groups(formats, outline)
        kinds = {group["format"] for group in groups}
        config: dict[str, Any] = {
            "format": kinds.pop() if len(kinds) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
            "ignore": [*targets.ignored(formats, outline), *self.mtp_patterns],
        }
        if self.kv_cache:
            config["kv_cache_scheme"] = schemes.FP8_CACHE
        QuantizationConfig.model_validate(copy.deepcopy(config))
        if objection := in_transformers.objection(outline, formats):
            # vLLM never reads the status. transformers refuses an unknown one, and shows it in its error.
            config["quantization_status"] = f"for vLLM or qtool.load: {objection}"
        elif in_transformers.must_unpack_on_load(outline, formats):
            config["dequantize"] = True
        return config

    def described_format(self, config: Mapping[str, Any], layer: Layer, parts: Parts) -> Format | None:
        if not (group := targets.group_of(config, layer)):
            return None
        format = schemes.format_of(group)
        refuse_act_order(layer, format, parts, "weight_g_idx")
        return format
