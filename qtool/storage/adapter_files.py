"""Chooses whether a merged model gets its tokenizer, chat template and pooling from the base or the adapter."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from qtool.storage.adapter import Adapter
from qtool.storage.checkpoint import read_json
from qtool.storage.sentence_stages import SENTENCE_MODULES_FILE
from qtool.storage.side_files import (
    TEMPLATE_FILE,
    TEMPLATE_FOLDER,
    TOKENIZER_CONFIG_FILE,
    is_card,
    is_chat_template,
    is_tokenizer_file,
    sentence_files,
    sort_side_files,
)
from qtool.storage.source import Source

_WITHOUT_A_VOCABULARY = (TOKENIZER_CONFIG_FILE, "special_tokens_map.json", "added_tokens.json")


def gather_side_files(base: Source, lora: Adapter, included: Sequence[str], folder: Path) -> dict[str, str]:
    """Copies a merged model's non-weight files into `folder`, and returns the reason for each file left out.

    A tokenizer, a chat template and the stages of sentence-transformers each come whole from the adapter if it has one.
    """
    home = lora.checkpoint.folder
    own, left_out = sort_side_files(lora.sizes, lora.checkpoint.weight_files, included, home.joinpath)
    own = [file for file in own if not is_card(file) or file in included]  # peft's card is an empty form
    inherited = set(base.side_files)
    if any(is_tokenizer_file(file) and file not in _WITHOUT_A_VOCABULARY for file in own):
        inherited = {file for file in inherited if not is_tokenizer_file(file)}
    if _has_a_template(home, own):
        inherited = {file for file in inherited if not is_chat_template(file)}
    if SENTENCE_MODULES_FILE in own:
        inherited -= sentence_files(base.side_files, base.folder.joinpath)
    places = {file: base.folder / file for file in inherited} | {file: home / file for file in own}
    for file, place in places.items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(place, folder / file)
    if not _has_a_template(folder, list(places)):
        for name, template in _templates_in_the_config(base.folder).items():
            file = TEMPLATE_FILE if name == "default" else f"{TEMPLATE_FOLDER}/{Path(name).name}.jinja"
            (folder / file).parent.mkdir(exist_ok=True)
            (folder / file).write_text(template, encoding="utf-8", newline="")
    return base.left_out | left_out


def _has_a_template(folder: Path, files: list[str]) -> bool:
    return TEMPLATE_FILE in files or bool(_templates_in_the_config(folder))


def _templates_in_the_config(folder: Path) -> dict[str, str]:
    """Returns the chat templates, by name, that older tokenizers keep in tokenizer_config.json."""
    file = folder / TOKENIZER_CONFIG_FILE
    stated = read_json(file).get("chat_template") if file.exists() else None
    if isinstance(stated, list):
        return {str(each.get("name")): str(each.get("template")) for each in stated if isinstance(each, dict)}
    return {"default": stated} if isinstance(stated, str) and stated else {}
