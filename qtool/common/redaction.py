"""Keeps access tokens out of whatever qtool prints or writes."""

import os
import re

_SECRETS = re.compile(r"hf_[A-Za-z0-9]{20,}|(?<=://)[^/\s@\"\\]{1,512}(?=@)|(?<=Bearer )[\w.~+/=-]{8,}")
_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")
# A shorter value is a placeholder, and might be part of any word.
_MIN_TOKEN_LENGTH = 8


def redacted(text: str) -> str:
    for variable in _VARIABLES:
        if len(token := os.environ.get(variable, "").strip()) >= _MIN_TOKEN_LENGTH:
            text = text.replace(token, "***")
    return _SECRETS.sub("***", text)
