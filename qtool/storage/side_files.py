"""Which of a source's other files travel with the quantized weights."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from qtool.storage.checkpoint import CONFIG_FILE, INDEX_FILES

REPORT_FILE = "qtool-report.json"
SENTENCE_MODULES_FILE = "modules.json"
"""Marks a sentence-transformers folder, whose numbered subfolders are further stages of the model."""
_SECRETS = (".env", ".netrc", ".git-credentials")
_WEIGHT_SUFFIXES = {
    ".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".ot", ".onnx", ".onnx_data", ".gguf", ".tflite",
}  # fmt: skip


def sort_side_files(files: Collection[str], weight_files: Collection[str]) -> tuple[list[str], dict[str, str]]:
    """The files to copy, and the reason for each one left out."""
    others = [PurePosixPath(f) for f in sorted(set(files) - {*weight_files, CONFIG_FILE, *INDEX_FILES})]
    model_folders = {path.parts[0] for path in others if len(path.parts) > 1 and _holds_weights(path)}
    copied, left_out = [], {}
    for path in others:
        if SENTENCE_MODULES_FILE in files and re.match(r"\d+_[^/]*/", str(path)):
            copied.append(str(path))
        elif path.parts[0] in model_folders:
            left_out[f"{path.parts[0]}/"] = "holds other weights"
        elif path.name in _SECRETS:
            left_out[str(path)] = "may hold secrets"
        elif _holds_weights(path):
            left_out[str(path)] = "weights or training state that the model does not load"
        else:
            copied.append(str(path))
    return copied, left_out


def _holds_weights(path: PurePosixPath) -> bool:
    return PurePosixPath(path.name.lower().removesuffix(".index.json")).suffix in _WEIGHT_SUFFIXES
