"""Registers the on-disk layouts under the names that `--format` and a config's `quant_method` use."""

from typing import TYPE_CHECKING

from qtool.common.registry import Registry

if TYPE_CHECKING:
    from qtool.outputs.layout import Layout

LAYOUTS: "Registry[type[Layout]]" = Registry(
    {
        "compressed-tensors": "qtool.outputs.compressed_tensors.layout:CompressedTensors",
        "awq": "qtool.outputs.awq_gemm:AwqGemm",
        "bitsandbytes": "qtool.outputs.bitsandbytes:Bitsandbytes",
        "gguf": "qtool.outputs.gguf.layout:Gguf",
        "gptq": "qtool.outputs.gptq:Gptq",
        "mlx": "qtool.outputs.mlx.layout:Mlx",
        "qtool": "qtool.outputs.native:Native",
    }
)
