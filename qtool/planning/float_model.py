"""Opens the float model that a job starts from."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from qtool.model.structure.outline import Outline, Weights, bare_outline, guess_layers
from qtool.model.structure.skeleton import Skeleton, float_skeleton
from qtool.model.structure.unloaded import check_nothing_is_dropped
from qtool.model.text_interface import check_settings_files
from qtool.schema.recipe import Recipe
from qtool.storage.checkpoint import Checkpoint
from qtool.storage.source import Source


@dataclass(frozen=True)
class FloatModel:
    source: Source
    checkpoint: Checkpoint
    """The source's checkpoint, with a tensor for each of the model's."""
    outline: Outline
    template: Any = None
    """The GGUF `Template`, if any. All plans of this model share it, so that its weights are matched only once."""

    @classmethod
    def of(cls, source: Source, recipe: Recipe, *, trusted: bool, compare_ties: bool) -> "FloatModel":
        """Opens a source's float model from its headers. Weights are read only with `compare_ties`."""
        if source.is_bare:
            specs = source.checkpoint.specs
            layers = guess_layers(specs, "embedding" if recipe.layers == ["embedding"] else "linear")
            return cls(source, source.checkpoint, bare_outline(layers, specs))
        skeleton, checkpoint = float_skeleton(source.checkpoint, compare_ties=compare_ties, trusted=trusted)
        check_nothing_is_dropped(skeleton.model, skeleton.stored, checkpoint.specs)
        check_settings_files(source.folder, source.side_files)
        return cls(source, checkpoint, skeleton)

    def with_template(self, path: Path) -> "FloatModel":
        from qtool.outputs.gguf.template.matching import Template  # other jobs need not import the gguf package

        assert isinstance(self.outline, Skeleton)
        return replace(self, template=Template(path, self.source, self.outline, self.checkpoint))

    @property
    def weights(self) -> Weights:
        return self.outline.weights_in(self.checkpoint)
