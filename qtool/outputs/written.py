"""A quantized folder, read back from its config and its bytes alone."""

from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from qtool.errors import InputError, abridged, first_line
from qtool.model.layers import Layer
from qtool.model.skeleton import Skeleton, build_skeleton, read_config
from qtool.numeric.format import Format, Quantized
from qtool.outputs.catalog import LAYOUTS
from qtool.outputs.layout import Layout, Parts
from qtool.storage.checkpoint import CONFIG_FILE, Checkpoint, Spec, read_json


@dataclass(frozen=True)
class Written:
    checkpoint: Checkpoint
    layout: Layout
    skeleton: Skeleton
    packed: dict[str, tuple[Layer, Format]]
    """The quantized layers, by the stored name that their float weight had."""

    @classmethod
    def open(cls, folder: Path) -> "Written":
        """Fails unless the index, the config and the tensors' headers agree."""
        if not folder.is_dir():
            raise InputError(f"There is no folder {folder}. Give the output of `qtool quantize`.")
        checkpoint = Checkpoint.open(folder)
        config = read_json(folder / CONFIG_FILE).get("quantization_config")
        if not isinstance(config, dict) or config.get("quant_method") not in LAYOUTS:
            raise InputError(f"{folder} is not quantized in a layout that qtool reads ({', '.join(LAYOUTS)}).")
        layout = LAYOUTS[config["quant_method"]]()
        codes = f".{layout.codes_part}"
        names = [name.removesuffix(codes) + ".weight" if name.endswith(codes) else name for name in checkpoint.specs]
        written = cls(checkpoint, layout, build_skeleton(read_config(folder), names), {})
        for layer in written.skeleton.layers.values():
            name = written.skeleton.stored[layer.weight_key]
            try:
                number = layout.described_format(config, layer, written._parts(name))
            except (KeyError, TypeError, ValueError, AttributeError) as error:
                cause = f"{type(error).__name__}: {first_line(error)}"
                raise InputError(f"The quantization_config in {folder} does not fit {name} ({cause}).") from error
            if number:
                written.packed[name] = layer, number
        written._check_headers()
        return written

    def quantized(self, name: str) -> Quantized:
        return self.layout.unpack(*self.packed[name], self._parts(name))

    def weights(self, key: str) -> Tensor:
        """One of the model's tensors, decoded if it is quantized."""
        name = self.skeleton.stored[key]
        if name not in self.packed:
            return self.checkpoint.read(name)
        return self.packed[name][0].oriented(self.quantized(name).decode()).contiguous()

    def _parts(self, name: str) -> Parts:
        return lambda part: self.checkpoint.read(part_name(name, part))

    def _check_headers(self) -> None:
        found, faults = self.checkpoint.specs, []
        expected = {
            part_name(name, part): (part, spec)
            for name, scheme in self.packed.items()
            for part, spec in self.layout.specs(*scheme).items()
        }
        for key, parameter in self.skeleton.model.named_parameters():
            if (name := self.skeleton.stored[key]) not in self.packed:
                expected[name] = "", Spec(parameter.dtype, tuple(parameter.shape))
        for name, (part, spec) in expected.items():
            if name not in found:
                faults.append(f"{name} is missing")
            elif not self.layout.accepts(part, spec, found[name]):
                faults.append(f"{name} is {found[name]}, not {spec}")
        if faults:
            raise InputError(f"The tensors in {self.checkpoint.folder} disagree with its config: {abridged(faults)}.")


def part_name(weight_name: str, part: str) -> str:
    """The stored name of one of the tensors that replace a float weight."""
    return f"{weight_name.removesuffix('.weight')}.{part}"
