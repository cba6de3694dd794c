"""A GGUF file as a checkpoint, with the source's names and order of rows. Blocks come as bytes."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import torch
from torch import Tensor

from qtool.common.errors import InputError, abridged, first_line
from qtool.numeric.blocks import BLOCK_FORMATS
from qtool.outputs.gguf.architecture import row_order
from qtool.storage.checkpoint import DTYPES, Checkpoint, Spec

FILE = "model.gguf"
DIVISORS = "rope_freqs.weight"


@dataclass(frozen=True)
class GgufCheckpoint(Checkpoint):
    types: dict[str, str]
    offsets: dict[str, int]
    row_orders: dict[str, Tensor | None]

    @classmethod
    def named(cls, folder: Path, names: Mapping[str, str]) -> "GgufCheckpoint":
        """`names` has llama.cpp's name for each of the source's."""
        try:
            reader = gguf.GGUFReader(folder / FILE)
            architecture = reader.fields["general.architecture"].contents()
            head_width = int(reader.fields[f"{architecture}.attention.key_length"].contents())
        except (ValueError, LookupError, TypeError, OverflowError, MemoryError, FileNotFoundError) as error:
            raise InputError(f"{folder / FILE} is damaged or missing ({first_line(error)}). Fetch it again.") from error
        held = {tensor.name: tensor for tensor in reader.tensors if tensor.name != DIVISORS}
        if disputed := set(held) ^ set(names.values()):
            raise InputError(f"{folder / FILE} and its config disagree about {abridged(sorted(disputed))}.")
        found = cls(folder, {}, dict.fromkeys(names, FILE), {}, {}, {})
        for name, own in names.items():
            tensor, shape = held[own], held[own].data.shape
            if (kind := tensor.tensor_type.name) == "BF16":  # which numpy has only as bytes
                shape = (*shape[:-1], shape[-1] // 2)
            elif kind not in (*BLOCK_FORMATS, "F32", "F16"):
                raise InputError(f"{own} in {folder / FILE} is {kind}, which qtool does not write.")
            found.specs[name], found.types[name] = Spec(DTYPES.get(kind, torch.uint8), shape), kind
            found.offsets[name] = int(tensor.data_offset)
            found.row_orders[name] = row_order(architecture, own, shape[0], head_width)
        return found

    def read(self, name: str, index: int | None = None, *, mapped: bool = False) -> Tensor:
        spec, order = self.specs[name], self.row_orders[name]
        content = np.fromfile(self.folder / FILE, np.uint8, spec.nbytes, offset=self.offsets[name])
        tensor = torch.from_numpy(content).view(spec.dtype).view(spec.shape)
        tensor = tensor if order is None else tensor[order.argsort()]
        return tensor if index is None else tensor[index]
