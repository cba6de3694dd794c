"""The layouts by name."""

from qtool.outputs.awq_gemm import AwqGemm
from qtool.outputs.bitsandbytes import Bitsandbytes
from qtool.outputs.compressed_tensors import CompressedTensors
from qtool.outputs.gguf.layout import Gguf
from qtool.outputs.layout import Layout
from qtool.outputs.native import Native

LAYOUTS: dict[str, type[Layout]] = {
    CompressedTensors.name: CompressedTensors,
    AwqGemm.name: AwqGemm,
    Bitsandbytes.name: Bitsandbytes,
    Gguf.name: Gguf,
    Native.name: Native,
}
