"""Defines what the programs that open a layout accept, and how they run it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Generic

import torch

from qtool.model.layers import Layer
from qtool.model.structure.float_parts import barred_layers
from qtool.model.structure.outline import AnyOutline
from qtool.model.structure.skeleton import Skeleton
from qtool.numeric.format import Format
from qtool.outputs.loader import OPENS, Loader
from qtool.outputs.request import Request, Scope
from qtool.outputs.runners import QtoolLoad, Runner, Vllm
from qtool.outputs.vllm import fused_layers
from qtool.storage.checkpoint import Checkpoint

PACKED = "stays packed"
WIDENED = "is widened to float again, which saves no memory"
OWN_LOADING = "import qtool; model = qtool.load({arguments})"
STOCK_LOADING = "from transformers import {loader}; model = {loader}.from_pretrained({arguments})"


class LoaderRules(ABC, Generic[AnyOutline]):
    loader_package: ClassVar[str | None]
    """The package that transformers imports to open this layout, or None if it cannot open it."""
    loading_code: ClassVar[str] = STOCK_LOADING
    in_memory: ClassVar[Mapping[str, str]] = {}
    """Says for each stock loader whether the weights stay packed in memory or are dequantized."""
    library_name: ClassVar[str | None] = "transformers"
    """The `library_name` for the model card on the Hugging Face hub."""
    holds_short_groups: ClassVar[bool] = False
    is_for_servers: ClassVar[bool] = False
    """True if the layout can store activation formats, servers' weight formats such as NVFP4, and KV cache scales."""
    budgets_experts: ClassVar[bool] = False
    """True if a size budget may give each stack of MoE experts its own bit width."""
    budgets_channels: ClassVar[bool] = False
    """True if a size budget may give a layer one scale for each output channel."""
    budget_embeddings: ClassVar[tuple[str, ...] | None] = None
    """Which of "head" and "embedding" a size budget may quantize too. None if the layout cannot mix bit widths."""
    packs_embeddings_at_a_cost: ClassVar[bool] = False
    """True if only some of the layout's loaders accept a quantized embedding, and only in symmetric integers."""

    @classmethod
    def scope(cls, request: Request[Skeleton]) -> Scope:
        """Returns which layers may be quantized in this layout, or raises if the layout cannot serve the request."""
        return Scope(request.kinds, barred_layers(request.outline), fused_layers(request.outline), request.ranks)

    @abstractmethod
    def objection(self, layer: Layer, format: Format) -> str | None:
        """Returns why the layout or its loader would get a layer wrong, or None. Short groups are checked elsewhere."""

    def model_objection(self, outline: AnyOutline, formats: Mapping[str, Format]) -> str | None:
        """Returns why the loader would get the model wrong even though each layer can be stored, or None."""
        return None

    def adapted(self, outline: AnyOutline, formats: Mapping[str, Format]) -> tuple[dict[str, Format], list[str]]:
        """Returns the nearest formats that this layout's loaders accept, and notes on what was changed."""
        return dict(formats), []

    def packs_embedding(self, outline: AnyOutline, name: str) -> bool:
        """Returns whether any loader accepts this embedding quantized. See `packs_embeddings_at_a_cost`."""
        return True

    def budget_types(self, width: int) -> list[str] | None:
        """Lists the types that a size budget may pick for a layer with `width` inputs. None means grouped integers."""
        return None

    def runs_on(self, outline: AnyOutline, formats: Mapping[str, Format]) -> dict[str, Loader]:
        """Returns the programs that open the result, by name, with the main one first."""
        return ({"transformers": OPENS} if self.loader_package else {}) | {"qtool": OPENS}

    def runner(self, outline: AnyOutline, formats: Mapping[str, Format], dtype: torch.dtype) -> Runner:
        """Returns the main loader's memory estimator, for a model in `dtype`. vLLM runs an fp32 model in 16 bits."""
        return Vllm() if "vllm" in self.runs_on(outline, formats) else QtoolLoad(value_bytes=dtype.itemsize)

    def runs_for_certain(self, format: Format) -> bool:
        """Returns whether the main loader is known to run a format that a size budget might choose."""
        return True

    def commands(self, folder: str, files: list[str]) -> dict[str, str]:
        """Returns the command line that runs these weight files in each standalone loader, the main one first."""
        return {}

    def loading_template(self, outline: AnyOutline, formats: Mapping[str, Format]) -> str:
        return self.loading_code

    def packed_loading_code(self, outline: AnyOutline, formats: Mapping[str, Format]) -> str | None:
        """Returns a line of Python that, run first, keeps the weights packed in a loader that would dequantize them."""
        return None

    def cautions(self, outline: AnyOutline, formats: Mapping[str, Format]) -> list[str]:
        return []

    def installed_loader_fault(self, outline: AnyOutline, formats: Mapping[str, Format]) -> str | None:
        """Returns why the installed library versions may fail on a folder that later versions open, or None."""
        return None

    def loaded_bytes(self, outline: AnyOutline, file_bytes: int) -> int:
        """Returns the bytes of memory that transformers holds once it has loaded the folder."""
        return file_bytes

    def loader_options(self, outline: AnyOutline, checkpoint: Checkpoint) -> dict[str, Any]:
        """Returns extra keyword arguments for transformers' `from_pretrained`."""
        return {}
