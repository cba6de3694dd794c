"""The files of a layout, and the config that says what they hold."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Generic

from qtool.model.layers import Layer
from qtool.model.structure.outline import AnyOutline
from qtool.numeric.format import Format
from qtool.outputs.codec import Parts
from qtool.storage.checkpoint import Checkpoint, Header
from qtool.storage.derived import Derivation
from qtool.storage.shards import Shard, lay_out, shard_index


class Container(ABC, Generic[AnyOutline]):
    weight_suffix: ClassVar[str] = ".safetensors"
    shared_files: ClassVar[tuple[str, ...]] = ()
    """The weight files that every model of a set uses, and that only the first one writes."""

    @property
    def leaves_out_parts(self) -> bool:
        """Whether it holds only the language model as its loader runs it, without towers and the like."""
        return False

    @property
    def variant(self) -> str | None:
        """Which of the layout's variants this is, if it has some."""
        return None

    @property
    def keeps_images(self) -> bool:
        """Whether its loader can show images to a vision-language model."""
        return not self.leaves_out_parts

    def files(self, specs: Header, limit: int | None) -> list[Shard]:
        return lay_out(specs, limit)

    def index(self, specs: Header, limit: int | None) -> dict[str, Any] | None:
        """What tells a loader which file has which tensor, where it needs that."""
        return shard_index(specs, self.files(specs, limit))

    def loader_files(self, files: list[str], context: int | None) -> dict[str, str]:
        """Returns the text of each further file that a loader needs to run these weight files, by its name."""
        return {}

    def further_tensors(self, outline: AnyOutline, checkpoint: Checkpoint) -> dict[str, Derivation]:
        """Those that its loader needs beside the model's own, each made from the source's `checkpoint`."""
        return {}

    def cached_modules(self, outline: AnyOutline) -> dict[str, str]:
        """The attention modules whose cache has scales, each with its name in the checkpoint."""
        return {}

    @abstractmethod
    def describe(self, formats: Mapping[str, Format], outline: AnyOutline) -> dict[str, Any]:
        """The `quantization_config`, less its `quant_method`."""

    def config_additions(self, formats: Mapping[str, Format], outline: AnyOutline) -> dict[str, Any]:
        """What its loader needs in the config, beside that."""
        return {}

    @abstractmethod
    def described_format(self, config: Mapping[str, Any], layer: Layer, parts: Parts) -> Format | None:
        """The format that a `quantization_config` gives a layer; None for float."""

    def unreadable(self, config: Mapping[str, Any]) -> str | None:
        """What another tool's `quantization_config` asks for that qtool would not reproduce."""
        return None
