"""One GGUF file, beside a config that leads from the source's names to its own."""

import copy
import math
import tempfile
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import gguf
import numpy as np
import torch
from torch import Tensor

from qtool.common.errors import InputError
from qtool.model.layers import Layer
from qtool.model.outline import Outline
from qtool.numeric.blocks import BLOCK_FORMATS, Blocks
from qtool.numeric.format import Format, Quantized
from qtool.outputs.gguf import schemes
from qtool.outputs.gguf.architecture import frequency_divisors, row_order
from qtool.outputs.gguf.block_bytes import pack_blocks, row_bytes, unpack_blocks
from qtool.outputs.gguf.reading import DIVISORS, FILE, GgufCheckpoint
from qtool.outputs.layout import OWN_LOADING, PACKED, WIDENED, Layout, Parts, by_format
from qtool.outputs.loader import OPENS, Loader
from qtool.outputs.request import Request, Scope
from qtool.storage.checkpoint import DTYPES, Checkpoint, Header, Spec
from qtool.storage.shards import Shard

LAYOUT_VERSION = 1


@dataclass(frozen=True)
class Gguf(Layout):
    names: Mapping[str, str] = field(default_factory=dict)
    """llama.cpp's, by the source's."""
    types: Mapping[str, str] = field(default_factory=dict)
    """Of the quantized tensors, by llama.cpp's names."""
    metadata: gguf.GGUFWriter | None = None
    """With the settings and the tokenizer added, and no tensors. Like the types, it is only for writing."""
    divisors: Tensor | None = None

    name = "gguf"
    codes_part = "weight"
    loader_package = "gguf"
    in_memory: ClassVar = {"llama.cpp": PACKED, "transformers": WIDENED}
    loading_code = OWN_LOADING
    running_command = f"llama-cli -m {{folder}}/{FILE}"
    library_name = None
    weight_suffix = ".gguf"
    hides_scales = True

    @classmethod
    def scope(cls, request: Request) -> Scope:
        schemes.check_request(request)
        stored = schemes.names_in_the_file(request.outline.skeleton)
        tied = [name for name, layer in request.outline.layers.items() if layer.weight_key not in stored]
        return Scope(["linear", "embedding", "head"], dict.fromkeys(tied, "tied to the embedding"))

    @classmethod
    def planned(cls, request: Request, formats: Mapping[str, Format]) -> tuple[Layout, dict[str, Format], list[str]]:
        skeleton = request.outline.skeleton
        layers, own_names = [skeleton.layers[name] for name in formats], schemes.names_in_the_file(skeleton)
        main, notes = schemes.main_type(request, layers)
        mixed = schemes.mixed_formats(request, main, layers)
        metadata, cautions = schemes.file_metadata(request, main)
        layout = cls(
            names={skeleton.stored[key]: name for key, name in own_names.items()},
            types={own_names[layer.weight_key]: mixed[layer.name].name for layer in layers},
            metadata=metadata,
            divisors=frequency_divisors(skeleton.model),
        )
        return layout, mixed, [*notes, *cautions]

    @classmethod
    def opened(cls, folder: Path, config: Mapping[str, Any]) -> tuple[Layout, Checkpoint]:
        if config["version"] > LAYOUT_VERSION:
            raise InputError(f"The folder has version {config['version']} of qtool's GGUF config. Upgrade qtool.")
        names = config["tensors"]
        checkpoint = GgufCheckpoint.named(folder, names)
        held = Counter(kind for kind in checkpoint.types.values() if kind in BLOCK_FORMATS)
        if held != {kind: len(layers) for kind, layers in config["types"].items()}:  # Q4_0 and Q4_K are of one size
            raise InputError(f"{folder / FILE} and its config disagree about the tensors' types.")
        return cls(names=names), checkpoint

    def stored(self, format: Format) -> Format:
        return format

    def objection(self, layer: Layer, format: Format) -> str | None:
        """None, since `planned` chooses the types itself."""
        return None

    def loaded_bytes(self, outline: Outline, file_bytes: int) -> int:
        """transformers dequantizes it as it loads."""
        return 4 * sum(map(math.prod, outline.shapes.values()))

    def loader_options(self, outline: Outline, checkpoint: Checkpoint) -> dict[str, Any]:
        """Without the config, transformers would guess the width of a head."""
        return {"gguf_file": checkpoint.weight_files[0], "config": outline.skeleton.model.config}

    def float_specs(self, name: str, spec: Spec) -> Header:
        """llama.cpp refuses a tensor that it has no use for, and takes vectors only in fp32."""
        if name not in self.names:
            return {}
        return {name: Spec(torch.float32, spec.shape) if len(spec.shape) == 1 else spec}

    def runs_on(self, outline: Outline, formats: Mapping[str, Format]) -> dict[str, Loader]:
        return {"llama.cpp": OPENS._replace(command=self.running_command)} | super().runs_on(outline, formats)

    def specs(self, layer: Layer, format: Format) -> Header:
        assert isinstance(format, Blocks)
        return {"weight": Spec(torch.uint8, (layer.rows, row_bytes(format, layer.columns)))}

    def files(self, specs: Header, limit: int | None) -> list[Shard]:
        assert self.metadata
        writer = copy.copy(self.metadata)
        writer.tensors = [{}]
        if self.divisors is not None:
            writer.add_tensor_info(DIVISORS, self.divisors.shape, np.dtype(np.float32), self.divisors.nbytes)
        codes = {dtype: code for code, dtype in DTYPES.items()}
        for name, spec in specs.items():
            kind = gguf.GGMLQuantizationType[self.types.get(self.names[name]) or codes[spec.dtype]]
            counted_in = np.dtype(np.uint8 if spec.dtype == torch.uint8 else np.float32)
            writer.add_tensor_info(self.names[name], spec.shape, counted_in, spec.nbytes, kind)
        head = _padded(_head_of(writer)) + _padded(b"" if self.divisors is None else self.divisors.numpy().tobytes())
        offsets, orders, end = {}, {}, len(head)
        head_width = writer.kv_data[0][f"{writer.arch}.attention.key_length"].value
        for name, spec in specs.items():
            offsets[name], end = end, end + writer.ggml_pad(spec.nbytes, writer.data_alignment)
            if (order := row_order(writer.arch, self.names[name], spec.shape[0], head_width)) is not None:
                orders[name] = order
        return [Shard(FILE, head, offsets, end, orders)]

    def pack(self, quantized: Quantized) -> dict[str, Tensor]:
        return {"weight": pack_blocks(quantized)}

    def unpack(self, layer: Layer, format: Format, parts: Parts) -> Quantized:
        assert isinstance(format, Blocks)
        return unpack_blocks(parts("weight"), format)

    def decoded(self, layer: Layer, format: Format, parts: Parts) -> Tensor:
        """By the format's makers' own code."""
        return torch.from_numpy(gguf.dequantize(parts("weight").numpy(), gguf.GGMLQuantizationType[format.name]))

    def describe(self, formats: Mapping[str, Format], outline: Outline) -> dict[str, Any]:
        kinds = {format.name: layers for format, layers in by_format(formats).items()}
        return {"version": LAYOUT_VERSION, "types": kinds, "tensors": dict(self.names)}

    def described_format(self, config: Mapping[str, Any], layer: Layer, parts: Parts) -> Format | None:
        return next((BLOCK_FORMATS[kind] for kind, layers in config["types"].items() if layer.name in layers), None)


def _head_of(writer: gguf.GGUFWriter) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        writer.write_header_to_file(path := Path(folder, FILE))
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.close()
        return path.read_bytes()


def _padded(content: bytes) -> bytes:
    return content + bytes(-len(content) % gguf.GGUF_DEFAULT_ALIGNMENT)
