"""Chooses which of a source's non-weight files are copied beside the quantized weights.

People upload the output, and a training folder may hold keys and private data. So only known files are copied.
"""

import json
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from qtool.common.errors import InputError, suggestion
from qtool.storage.checkpoint import ADAPTER_CONFIG_FILE, CONFIG_FILE, INDEX_FILES, read_json
from qtool.storage.local_paths import without_local_paths
from qtool.storage.sentence_stages import SENTENCE_MODULES_FILE, sentence_stages

MODELFILE = "Modelfile"
REPORT_FILE = "qtool-report.json"
CARD_FILE = "README.md"
GENERATION_FILE = "generation_config.json"
TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
TEMPLATE_FILE = "chat_template.jinja"
TEMPLATE_FOLDER = "additional_chat_templates"

_TOKENIZER_FILES = {
    "tokenizer.json", TOKENIZER_CONFIG_FILE, "special_tokens_map.json", "added_tokens.json", "tekken.json",
    "vocab.json", "vocab.txt", "vocab-src.json", "vocab-tgt.json", "target_vocab.json", "entity_vocab.json",
    "merges.txt", "bpe.codes", "dict.txt", "emoji.json", "byte_maps.json", "normalizer.json", "word_shape.json",
    "word_pronunciation.json", "tokenizer.model", "tiktoken.model", "sentencepiece.bpe.model", "sentencepiece.model",
    "spiece.model", "spm.model", "spm_char.model", "source.spm", "target.spm", "prophetnet.tokenizer",
}  # fmt: skip
_MISTRAL_TOKENIZER = re.compile(r"tokenizer\.model\.v\d+(m\d+)?")
_TEMPLATES = re.compile(rf"chat_template\.(jinja|json)|{TEMPLATE_FOLDER}/[^/]+\.jinja")
_SETTINGS = {
    GENERATION_FILE, "preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
}  # fmt: skip
_SBERT_FILES = {
    SENTENCE_MODULES_FILE, "config_sentence_transformers.json",
    *(f"sentence_{family}_config.json" for family in ("bert", "roberta", "distilbert", "camembert", "albert")),
    "sentence_xlm-roberta_config.json", "sentence_xlnet_config.json",
}  # fmt: skip
_LICENSED_PART = r"(model|code|weights|third[_-]party)"
_LICENCE_NAME = r"(apache|mit|bsd|[al]?gpl|mpl|cc0|cc([_-](by|nc|sa|nd))+|openrail\w*|llama|gemma|qwen)[\d_.v-]*"
_NOTICES = re.compile(
    rf"""( ({_LICENSED_PART}[_-])? (licen[cs]es?|notices?|copying) ([_.-]({_LICENSED_PART}|{_LICENCE_NAME}))?
         | (acceptable[_-])?use[_-]policy | terms[_-]of[_-]use
         | licen[cs]es/(licen[cs]e[_.-])?{_LICENCE_NAME}
         ) (\.(md|txt|pdf))?
         | citation\.cff""",
    re.VERBOSE,
)
_WEIGHT_SUFFIXES = {
    ".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".ot", ".onnx", ".onnx_data", ".gguf", ".tflite",
    ".nemo", ".npz", ".npy", ".pkl", ".llamafile", ".data", ".mlmodel",
}  # fmt: skip


def is_read_by_loaders(file: str) -> bool:
    """Returns whether loaders read a file that is not the weights or config.json, such as a tokenizer file."""
    return is_tokenizer_file(file) or is_chat_template(file) or file in _SETTINGS or file in _SBERT_FILES


def is_for_editing(file: str) -> bool:
    """Returns whether a file is a starting point, such as a Modelfile, whose user-edited version is to be kept."""
    return bool(re.fullmatch(rf"{MODELFILE}(\.[A-Z0-9_]+)?", file))


def is_tokenizer_file(file: str) -> bool:
    return file in _TOKENIZER_FILES or bool(_MISTRAL_TOKENIZER.fullmatch(file))


def is_chat_template(file: str) -> bool:
    return bool(_TEMPLATES.fullmatch(file))


def is_card(file: str) -> bool:
    return file.lower() == CARD_FILE.lower()


def is_wanted(file: str) -> bool:
    """Returns whether a file is copied for its name alone: a loader's file, the model card or a licence."""
    return is_read_by_loaders(file) or is_card(file) or bool(_NOTICES.fullmatch(file.lower()))


def sort_side_files(
    files: Collection[str], weight_files: Collection[str], included: Sequence[str], fetch: Callable[[str], Path]
) -> tuple[list[str], dict[str, str]]:
    """Returns the files to copy, and the reason for each one left out. A folder with nothing to copy gets one entry."""
    others = sorted(set(files) - {*weight_files, CONFIG_FILE, *INDEX_FILES, REPORT_FILE, ADAPTER_CONFIG_FILE})
    copied = {file for file in others if is_wanted(file)} | sentence_files(others, fetch)
    configs = [file for file in files if file == CONFIG_FILE or (file in copied and file.endswith("_config.json"))]
    copied |= _own_code(others, configs, fetch)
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


def sentence_files(files: Collection[str], fetch: Callable[[str], Path]) -> set[str]:
    """Returns the files that sentence-transformers reads beside the model and its tokenizer."""
    if SENTENCE_MODULES_FILE not in files:
        return set()
    folders = tuple(f"{stage.path}/" for stage in sentence_stages(fetch(SENTENCE_MODULES_FILE).parent) if stage.path)
    found = _SBERT_FILES & set(files)
    for file in (file for file in files if file.startswith(folders)):
        name = file.rpartition("/")[2]
        if name.endswith(CONFIG_FILE) or name in ("model.safetensors", "pytorch_model.bin") or is_read_by_loaders(name):
            found.add(file)
    return found


def public_bytes(path: Path) -> bytes:
    """Returns a JSON settings file's bytes for the output, without local paths or a BOM, which breaks loaders."""
    content = path.read_bytes()
    settings = read_json(path)
    public = without_local_paths(settings)
    if public == settings and content.lstrip().startswith(b"{"):
        return content
    return (json.dumps(public, indent=2) + "\n").encode()


def is_settings_file(file: str) -> bool:
    name = file.rpartition("/")[2]
    return name == CONFIG_FILE or (is_read_by_loaders(name) and "config" in name)


def _own_code(files: Collection[str], configs: Iterable[str], fetch: Callable[[str], Path]) -> set[str]:
    """Returns a model's remote code: the modules that its configs name, their imports and vocabularies. None is run."""
    if not any(file.endswith(".py") for file in files):
        return set()
    named = " ".join(str(without_local_paths(read_json(fetch(config))).get("auto_map", "")) for config in configs)
    waiting = [f"{module}.py" for module in re.findall(r"([\w/]+)\.\w+'", named)]
    found = set()
    if SENTENCE_MODULES_FILE in files:
        stages = sentence_stages(fetch(SENTENCE_MODULES_FILE).parent)
        waiting += [f"{stage.type.rpartition('.')[0]}.py" for stage in stages]
    while waiting:
        file = waiting.pop()
        if file in files and file not in found:
            from transformers.dynamic_module_utils import get_relative_imports

            found.add(file)
            beside = PurePosixPath(file).parent
            waiting += [f"{beside / module.replace('.', '/')}.py" for module in get_relative_imports(fetch(file))]
            found |= _vocabulary_files(fetch(file).read_text(encoding="utf-8", errors="replace")) & set(files)
    return found


def _vocabulary_files(code: str) -> set[str]:
    """Returns the file names that a tokenizer's source code lists in `vocab_files_names`."""
    lists = re.findall(r"vocab_files_names\s*=\s*\{(.*?)\}", code, re.IGNORECASE | re.DOTALL)
    return set(re.findall(r""":\s*["'](?:\./)?([^"']+)["']""", " ".join(lists)))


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
