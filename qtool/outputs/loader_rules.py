"""What the programs that open a layout accept, and what they make of it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Generic

import torch

from qtool.model.layers import Layer
from qtool.model.structure.float_parts import barred_layers
from qtool.model.structure.outline import AnyOutline
from qtool.numeric.format import Format
from qtool.outputs.loader import OPENS, Loader
from qtool.outputs.request import Request, Scope
from qtool.outputs.runners import QtoolLoad, Runner, Vllm
from qtool.outputs.vllm import fused_layers
from qtool.storage.checkpoint import Checkpoint

if TYPE_CHECKING:
    from qtool.model.structure.skeleton import Skeleton

PACKED = "stays packed"
WIDENED = "is widened to float again, which saves no memory"
OWN_LOADING = "import qtool; model = qtool.load({arguments})"
STOCK_LOADING = "from transformers import {loader}; model = {loader}.from_pretrained({arguments})"


class LoaderRules(ABC, Generic[AnyOutline]):
    loader_package: ClassVar[str | None]
    """What transformers imports to open this layout; None where it cannot."""
    loading_code: ClassVar[str] = STOCK_LOADING
    in_memory: ClassVar[Mapping[str, str]] = {}
    """What becomes of the weights in each stock loader."""
    library_name: ClassVar[str | None] = "transformers"
    """For the card on the hub."""
    holds_short_groups: ClassVar[bool] = False
    is_for_servers: ClassVar[bool] = False
    """Whether it holds input formats, servers' weight formats and a KV cache's scales."""
    budgets_experts: ClassVar[bool] = False
    """Whether each stack of experts may have bits of its own."""
    budgets_channels: ClassVar[bool] = False
    """Whether a size budget may give a layer one scale for each output channel."""
    budget_tables: ClassVar[tuple[str, ...] | None] = None
    """The kinds of table that a size budget may pack too. None where the layout cannot mix bit widths at all."""
    packs_tables_at_a_cost: ClassVar[bool] = False
    """Whether only some of its loaders take a packed embedding, and only in symmetric integers."""

    @classmethod
    def scope(cls, request: "Request[Skeleton]") -> Scope:
        """It may refuse the request."""
        return Scope(request.kinds, barred_layers(request.outline), fused_layers(request.outline), request.ranks)

    @abstractmethod
    def objection(self, layer: Layer, format: Format) -> str | None:
        """Why this layout, or its loader, would get the layer wrong. Short groups are asked about apart."""

    def model_objection(self, outline: AnyOutline, formats: Mapping[str, Format]) -> str | None:
        """Why its loader would get the model wrong, although the layout can hold each of its layers."""
        return None

    def adapted(self, outline: AnyOutline, formats: Mapping[str, Format]) -> tuple[dict[str, Format], list[str]]:
        """The nearest formats that this layout's loaders take, and notes on what was changed."""
        return dict(formats), []

    def packs_table(self, outline: AnyOutline, name: str) -> bool:
        """Whether one of its loaders takes this embedding packed, where it `packs_tables_at_a_cost`."""
        return True

    def budget_types(self, width: int) -> list[str] | None:
        """What a size budget chooses among for a layer with so many inputs. None is integers in the usual groups."""
        return None

    def runs_on(self, outline: AnyOutline, formats: Mapping[str, Format]) -> dict[str, Loader]:
        """The programs that open the result."""
        return ({"transformers": OPENS} if self.loader_package else {}) | {"qtool": OPENS}

    def runner(self, outline: AnyOutline, formats: Mapping[str, Format], dtype: torch.dtype) -> Runner:
        """The first of them, for a language model that computes in `dtype`. vLLM runs one in fp32 in 16 bits."""
        return Vllm(2) if "vllm" in self.runs_on(outline, formats) else QtoolLoad(dtype.itemsize)

    def runs_for_certain(self, format: Format) -> bool:
        """Whether the first loader is known to run a format that a budget might choose."""
        return True

    def commands(self, folder: str, files: list[str]) -> dict[str, str]:
        """For a layout whose loaders are programs: the line that runs these weight files, in each. Its own is first."""
        return {}

    def loading_template(self, outline: AnyOutline, formats: Mapping[str, Format]) -> str:
        return self.loading_code

    def packed_loading_code(self, outline: AnyOutline, formats: Mapping[str, Format]) -> str | None:
        """A line that, before the loading code, keeps the weights packed in a loader that would widen them."""
        return None

    def cautions(self, outline: AnyOutline, formats: Mapping[str, Format]) -> list[str]:
        """What a user should know before they deploy the result."""
        return []

    def installed_loader_fault(self, outline: AnyOutline, formats: Mapping[str, Format]) -> str | None:
        """Why the libraries of this environment may fail on a folder that later versions open."""
        return None

    def loaded_bytes(self, outline: AnyOutline, file_bytes: int) -> int:
        """What transformers holds once it has opened the folder."""
        return file_bytes

    def loader_options(self, outline: AnyOutline, checkpoint: Checkpoint) -> dict[str, Any]:
        """For `from_pretrained`."""
        return {}
