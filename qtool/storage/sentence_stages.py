"""Reads the pipeline stages of a sentence-transformers model from its `modules.json`."""

import json
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from qtool.common.errors import InputError, first_line
from qtool.common.validation import read_text
from qtool.storage.checkpoint import JSON_LIMIT_BYTES

SENTENCE_MODULES_FILE = "modules.json"


class SentenceStage(NamedTuple):
    type: str
    """The import path of the stage's class."""
    path: str
    """The stage's folder within the model's. It is empty for the transformer itself."""

    @property
    def kind(self) -> str:
        """The bare class name for a stage that sentence-transformers defines, else the full import path."""
        is_stock = self.type.startswith("sentence_transformers.")
        return self.type.rpartition(".")[2] if is_stock else self.type


def sentence_stages(folder: Path) -> list[SentenceStage]:
    file = folder / SENTENCE_MODULES_FILE
    try:
        listed = json.loads(read_text(file, "file", JSON_LIMIT_BYTES)) if file.exists() else []
        stages = [SentenceStage(str(each["type"]), "/".join(PurePosixPath(each["path"]).parts)) for each in listed]
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"{file} is not a valid list of modules ({first_line(error)}). Fetch it again.") from error
    for stage in stages:
        if stage.path.startswith("/") or ".." in stage.path.split("/"):
            raise InputError(f"{file} puts a stage in {stage.path}, outside the model's folder. Move it inside.")
    return stages
