"""Which of a source's other files travel with the quantized weights.

People upload the output, and a training folder may hold keys and private data. So only known files are copied.
"""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from qtool.common.errors import InputError, suggestion
from qtool.storage.checkpoint import ADAPTER_CONFIG_FILE, CONFIG_FILE, INDEX_FILES, read_json

REPORT_FILE = "qtool-report.json"
SENTENCE_MODULES_FILE = "modules.json"
"""Marks a sentence-transformers folder, whose numbered subfolders are further stages of the model."""
_OF_TOKENIZERS = (
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "tekken.json",
    "vocab*.json", "vocab*.txt", "*_vocab.json", "merges.txt", "bpe.codes", "dict.txt", "emoji.json", "byte_maps.json",
    "word_shape.json", "word_pronunciation.json", "tokenizer.model*", "*.model", "*.spm", "*.tiktoken", "*.tokenizer",
    "chat_template.json", "*.jinja",
)  # fmt: skip
_READ_BY_LOADERS = (
    *_OF_TOKENIZERS, "generation_config.json", "*processor_config.json", "normalizer.json",
    SENTENCE_MODULES_FILE, "sentence_*_config.json", "config_sentence_transformers.json",
)  # fmt: skip
_TEMPLATE_FOLDERS = ("additional_chat_templates", "templates")
_NOTICES = re.compile(
    r"([\w-]+[_-])?(licen[cs]es?|notices?|copying|use_policy|terms|citation)([_-][\w-]+|[_-][\w-]+\.\d)?(\.(md|txt|pdf|cff))?|readme\.md"
)
_WEIGHT_SUFFIXES = {
    ".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".ot", ".onnx", ".onnx_data", ".gguf", ".tflite",
    ".nemo", ".npz", ".npy", ".pkl", ".llamafile", ".data", ".mlmodel",
}  # fmt: skip


def is_read_by_loaders(file: str) -> bool:
    """Apart from the weights and the config."""
    folder, _, name = file.rpartition("/")
    if folder:
        return folder in _TEMPLATE_FOLDERS and name.endswith(".jinja")
    return any(fnmatchcase(name, pattern) for pattern in _READ_BY_LOADERS)


def is_tokenizer_file(file: str) -> bool:
    return any(fnmatchcase(file, pattern) for pattern in _OF_TOKENIZERS)


def is_wanted(file: str) -> bool:
    """By its name alone."""
    is_notice = bool(_NOTICES.fullmatch(file.lower())) or file.lower().startswith(("licenses/", "licences/"))
    return is_read_by_loaders(file) or is_notice


def sort_side_files(
    files: Collection[str], weight_files: Collection[str], included: Sequence[str], fetch: Callable[[str], Path]
) -> tuple[list[str], dict[str, str]]:
    """The files to copy, and the reason for each one left out. A folder with nothing to copy is named as a whole."""
    others = sorted(set(files) - {*weight_files, CONFIG_FILE, *INDEX_FILES, REPORT_FILE, ADAPTER_CONFIG_FILE})
    copied = {file for file in others if is_wanted(file)}
    if SENTENCE_MODULES_FILE in files:
        copied |= {file for file in others if _is_of_a_sentence_module(file)}
    copied |= _own_code(others, [CONFIG_FILE, *(file for file in copied if file.endswith("_config.json"))], fetch)
    for pattern in included:
        copied |= matching_files(pattern, others)
    entered = {file.partition("/")[0] for file in copied}
    left_out: dict[str, str] = {}
    for file in (file for file in others if file not in copied):
        top, slash, _ = file.partition("/")
        name = file if top in entered else top + slash
        if _holds_weights(file):
            left_out[name] = "weights or training state that the model does not load"
        else:
            left_out.setdefault(name, "no loader needs it, and it may be private")
    return sorted(copied), left_out


def _is_of_a_sentence_module(file: str) -> bool:
    folder, _, name = file.rpartition("/")
    is_part = name in (CONFIG_FILE, "model.safetensors", "pytorch_model.bin") or is_read_by_loaders(name)
    return is_part and bool(re.fullmatch(r"\d+_[^/]*", folder))


def _own_code(files: Collection[str], configs: Iterable[str], fetch: Callable[[str], Path]) -> set[str]:
    """The modules that the configs name, and those that they import in turn. None of it is run."""
    if not any(file.endswith(".py") for file in files):
        return set()
    named = " ".join(str(read_json(fetch(config)).get("auto_map", "")) for config in configs)
    waiting, found = [f"{module}.py" for module in re.findall(r"([\w/]+)\.\w+'", named)], set()
    while waiting:
        file = waiting.pop()
        if file in files and file not in found:
            from transformers.dynamic_module_utils import get_relative_imports

            found.add(file)
            beside = PurePosixPath(file).parent
            waiting += [f"{beside / module.replace('.', '/')}.py" for module in get_relative_imports(fetch(file))]
    return found


def matching_files(pattern: str, files: Collection[str]) -> set[str]:
    wanted = pattern.removeprefix("./").rstrip("/")
    found = {file for file in files if fnmatchcase(file, wanted) or fnmatchcase(file, f"{wanted}/*")}
    if not found:
        raise InputError(f"--include '{pattern}' matches none of the source's other files.{suggestion(wanted, files)}")
    # Beside the quantized weights, a loader might pick these up in their place.
    if rivals := sorted(f for f in found if "/" not in f and (_holds_weights(f) or f == ADAPTER_CONFIG_FILE)):
        raise InputError(f"--include '{pattern}' would copy other weights, such as {rivals[0]}. Narrow the pattern.")
    return found


def _holds_weights(file: str) -> bool:
    return PurePosixPath(file.lower().removesuffix(".index.json")).suffix in _WEIGHT_SUFFIXES
