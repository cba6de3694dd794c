"""Reads and validates users' files and values, with error messages that name the place at fault."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError

from qtool.common.errors import InputError, suggestion


class Strict(BaseModel):
    """A base class for settings that rejects unknown keys, so that a misspelling cannot pass unnoticed."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


Model = TypeVar("Model", bound=BaseModel)


def known_version(newest: int, what: str) -> AfterValidator:
    def check(version: int) -> int:
        if not 1 <= version <= newest:
            raise ValueError(f"this qtool reads {what} up to version {newest}; upgrade it for later ones")
        return version

    return AfterValidator(check)


def one_of(names: Collection[str], *others: str) -> AfterValidator:
    """Returns a pydantic validator for a choice. `names` is read at each check, so it may be a registry."""

    def check(name: str) -> str:
        known = [*names, *others]
        if name not in known:
            raise ValueError(f"'{name}' is not one of {', '.join(map(repr, known))}")
        return name

    return AfterValidator(check)


def device_name(name: object) -> str:
    if not re.fullmatch(r"auto|cpu|mps|meta|cuda(:(0|[1-9]\d?))?", wanted := str(name).strip().lower()):
        raise InputError(f"Unknown device '{name}'. Use auto, cpu, cuda, cuda:N, mps or meta.")
    return wanted


def read_text(path: Path, what: str, limit_bytes: int) -> str:
    try:
        if path.is_char_device():
            raise InputError(f"The {what} {path} is a device. Give a file.")
        if path.stat().st_size > limit_bytes:
            raise InputError(f"The {what} {path} is over the limit of {limit_bytes >> 20} MiB. Use a smaller file.")
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"The {what} {path} is not UTF-8 (byte {error.start}). Save it as UTF-8.") from error
    except OSError as error:
        raise InputError(f"Cannot read the {what} {path}: {error.strerror}. Check the path.") from error
    if "\0" in text:
        raise InputError(f"The {what} {path} holds NUL bytes, as UTF-16 or binary files do. Save it as UTF-8.")
    return text


def validated(model: type[Model], data: Any, what: str) -> Model:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise InputError(f"{what}: " + " ".join(_explain(model, e) for e in error.errors()[:3])) from error


def _explain(model: type[BaseModel], problem: Any) -> str:
    place = ".".join(str(part) for part in problem["loc"])
    if problem["type"] == "extra_forbidden":
        return f"'{place}' is not a known key.{suggestion(str(problem['loc'][-1]).lower(), _keys(model))}"
    message = problem["msg"].removeprefix("Value error, ").rstrip(".")
    return f"'{place}': {message}." if place else f"{message}."


def _keys(annotation: Any) -> set[str]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        fields = annotation.model_fields
        aliases = (getattr(field.validation_alias, "choices", ()) for field in fields.values())
        return set(fields).union(*aliases, *(_keys(field.annotation) for field in fields.values()))
    return set().union(*(_keys(argument) for argument in get_args(annotation)))
