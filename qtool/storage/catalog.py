"""Registers a decoder for each kind of source checkpoint that is already quantized."""

from qtool.common.registry import Registry
from qtool.storage.decoders.decoder import Decoder

DECODERS: Registry[type[Decoder]] = Registry(
    {
        "fp8": "qtool.storage.decoders.fp8:Fp8Decoder",
        "compressed-tensors": "qtool.storage.decoders.compressed_tensors:CompressedTensorsDecoder",
        "mxfp4": "qtool.storage.decoders.mxfp4:Mxfp4Decoder",
        "awq": "qtool.storage.decoders.awq:AwqDecoder",
        "gptq": "qtool.storage.decoders.gptq:GptqDecoder",
        "bitsandbytes": "qtool.storage.decoders.bitsandbytes:BitsandbytesDecoder",
    }
)
