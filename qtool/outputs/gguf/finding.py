"""Finds the GGUF files that a folder's config refers to, even if they have been renamed."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qtool.common.errors import InputError
from qtool.outputs.gguf.metadata import file_type
from qtool.outputs.gguf.reading import SPLIT_NAME, GgufModel


def find_model(folder: Path, config: Mapping[str, Any]) -> GgufModel:
    by_stem = {}
    for path in sorted(set(folder.glob("*.gguf")) - set(folder.glob("mmproj*"))):
        split = SPLIT_NAME.fullmatch(path.name)
        by_stem[split["stem"] if split else path.stem] = path
    if (stem := config.get("stem", "model")) in by_stem:
        return GgufModel.open(by_stem[stem])
    taken = {variant["stem"] for variant in config.get("variants", {}).values()}
    for model in (GgufModel.open(path) for name, path in by_stem.items() if name not in taken):
        if model.architecture == "clip":
            continue
        if "variant" not in config or model.value("general.file_type") == file_type(config["variant"]):
            return model
    raise InputError(f"{folder / stem}.gguf is damaged or missing. Fetch it again.")


def find_other_files(folder: Path, config: Mapping[str, Any]) -> list[str]:
    """Returns the current names of the files that accompany a GGUF model. The mmproj may have been renamed."""
    found = []
    for file in config.get("other_files", ()):
        if not (folder / file).is_file() and file.endswith(".gguf"):
            paths = sorted(folder.glob("*.gguf"))
            file = next((path.name for path in paths if GgufModel.open(path).architecture == "clip"), file)
        if not (folder / file).is_file():
            raise InputError(f"{folder / file} is missing. Fetch it again.")
        found.append(file)
    return found
