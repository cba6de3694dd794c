"""Replaces transformers' compressed-tensors quantizer with one that keeps the weights packed."""

from typing import Any

from torch import Tensor, nn
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING, register_quantizer
from transformers.quantizers.quantizer_compressed_tensors import CompressedTensorsHfQuantizer

from qtool.model.layers import Layer
from qtool.outputs.compressed_tensors.layout import CompressedTensors
from qtool.runtime.embedding import PackedEmbedding
from qtool.runtime.linear import PackedLinear


class PackedQuantizer(CompressedTensorsHfQuantizer):  # type: ignore[misc]
    """Loads weights into packed layers, except for offloaded layers and models with quantized inputs or KV cache."""

    _has_packed_layers = False

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        super()._process_model_after_weight_loading(model, **kwargs)
        layout = CompressedTensors()
        config = self.quantization_config.to_dict()
        groups = (config.get("config_groups") or {}).values()
        rounds_more = config.get("kv_cache_scheme") or any(group.get("input_activations") for group in groups)
        if config.get("dequantize") or not groups or rounds_more or layout.unreadable(config):
            return model
        is_all_packed = True
        for name, module in list(model.named_modules()):
            if hasattr(module, "weight_scale"):
                packed = _packed_form(name, module, layout, config, model.dtype)
                if packed is not None:
                    model.set_submodule(name, packed)
                self._has_packed_layers |= packed is not None
                is_all_packed &= packed is not None
        if is_all_packed:
            self.compressor.remove_decompression_hook(model)
        return model

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return not self._has_packed_layers


def _packed_form(
    name: str, module: Any, layout: CompressedTensors, config: dict[str, Any], dtype: Any
) -> nn.Module | None:
    if type(module) is nn.Linear:
        layer = Layer(name, "linear", module.out_features, module.in_features)
    elif type(module) is nn.Embedding:
        layer = Layer(name, "embedding", module.num_embeddings, module.embedding_dim)
    else:
        return None

    def parts(key: str) -> Tensor:
        return module.state_dict()[key].cpu()

    if module.weight_scale.is_meta or (format := layout.described_format(config, layer, parts)) is None:
        return None
    packed = layout.packed(layer, format, parts).with_its_own_scale_dtype()
    if layer.kind == "embedding":
        return PackedEmbedding(packed, layer, dtype, module.padding_idx).to(module.weight_scale.device)
    return PackedLinear(packed, layer, dtype, module.bias).to(module.weight_scale.device)


def register() -> None:
    del AUTO_QUANTIZER_MAPPING[CompressedTensors.name]
    register_quantizer(CompressedTensors.name)(PackedQuantizer)
