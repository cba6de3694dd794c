"""Parses a YAML batch file into jobs, and validates all of them before any starts."""

import math
import re
from collections.abc import Iterator, Mapping
from itertools import pairwise, product
from pathlib import Path, PurePath
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from qtool.common.errors import InputError, suggestion
from qtool.common.validation import Strict, known_version, validated
from qtool.schema.options import QuantizeOptions
from qtool.schema.yaml_files import read_yaml

BATCH_VERSION = 1
LIMIT_JOBS = 10_000
DEFAULT_OUTPUT = "out/{source}-{method}"
_ALTERNATIVES = ({"method", "recipe"}, {"bits", "max_size"}, {"bits", "fit"})
_SYNONYMS = {"o": "output", "sources": "source", "methods": "method"}


def _flag_names(flags: Any) -> Any:
    """Normalizes the keys of a job's flags to their Python spelling, such as `--max-size` to `max_size`."""
    if not isinstance(flags, dict):
        return {} if flags is None else flags
    names = (str(key).strip().lower().lstrip("-").replace("-", "_") for key in flags)
    renamed = dict(zip((_SYNONYMS.get(name, name) for name in names), flags.values(), strict=True))
    if len(renamed) < len(flags):
        raise ValueError("a key is given twice, in two spellings")
    return renamed


def _rows(rows: Any) -> Any:
    return [row for row in rows or () if row is not None] if isinstance(rows, list | None) else rows


Flags = Annotated[dict[str, Any], BeforeValidator(_flag_names)]


class _File(Strict):
    version: Annotated[int, known_version(BATCH_VERSION, "batch files")] = BATCH_VERSION
    defaults: Flags = Field(default_factory=dict)
    matrix: Flags = Field(default_factory=dict)
    jobs: Annotated[list[Flags], BeforeValidator(_rows)] = Field(default_factory=list)


class Job(QuantizeOptions):
    source: Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)]


def read_jobs(path: Path) -> list[Job]:
    content = read_yaml(path, "batch file")
    if not isinstance(content, dict):
        raise InputError(f"Batch file {path} holds no `key: value` lines. It needs `jobs:` or `matrix:`.")
    file = validated(_File, {str(key).lower(): value for key, value in content.items()}, f"Batch file {path}")
    jobs = [_job(file.defaults, flags, f"Batch file {path}, {place}") for place, flags in _listed(file, path)]
    if not jobs:
        raise InputError(f"Batch file {path} has no jobs. List some under `jobs:`, or give a `matrix:`.")
    for one, other in pairwise(sorted(job.output.resolve() for job in jobs)):
        if other.is_relative_to(one):
            raise InputError(f"Batch file {path}: two jobs write into {one}. Give each an `output` of its own.")
    return jobs


def _listed(file: _File, path: Path) -> Iterator[tuple[str, Mapping[str, Any]]]:
    axes = {key: values if isinstance(values, list) else [values] for key, values in file.matrix.items()}
    if len(file.jobs) + (math.prod(map(len, axes.values())) if axes else 0) > LIMIT_JOBS:
        raise InputError(f"Batch file {path} is over the limit of {LIMIT_JOBS:,} jobs. Split it.")
    if empty := next((key for key, values in axes.items() if not values), None):
        raise InputError(f"Batch file {path}: the matrix has no values for '{empty}'. List some, or drop the key.")
    yield from ((f"job {number}", flags) for number, flags in enumerate(file.jobs, 1))
    yield from (("the matrix", dict(zip(axes, values, strict=True))) for values in product(*axes.values()) if axes)


def _job(defaults: Mapping[str, Any], own: Mapping[str, Any], place: str) -> Job:
    replaced = {key for pair in _ALTERNATIVES if pair & set(own) for key in pair}
    flags = {key: value for key, value in defaults.items() if key not in replaced} | dict(own)
    flags = {key: value for key, value in flags.items() if value is not None or key not in Job.model_fields}
    if {"method", "recipe"} <= set(flags):
        raise InputError(f"{place}: give `method` or `recipe`, not both.")
    job = validated(Job, flags, place)
    try:
        # One set of defaults serves many methods, so a key applies to the jobs that have a use for it.
        idle = {key: Job.model_fields[key].default for key in job.idle_flags()}
        output = _filled(str(flags.get("output", DEFAULT_OUTPUT)), flags | {"method": job.method_name})
    except InputError as error:
        raise InputError(f"{place}: {error}") from error
    return job.model_copy(update=idle | {"output": Path(output).expanduser()})


def _filled(template: str, flags: Mapping[str, Any]) -> str:
    def value(placeholder: re.Match[str]) -> str:
        if (key := placeholder[1].lower().replace("-", "_")) not in flags:
            raise InputError(f"`output` has {placeholder[0]}, which the job does not set.{suggestion(key, flags)}")
        return PurePath(str(flags[key])).name

    return re.sub(r"\{([\w-]+)\}", value, template)
