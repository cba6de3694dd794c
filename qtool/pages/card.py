"""The model card. It is meant for publishing, so it names no local path and quotes no text."""

import re
from pathlib import Path, PurePath
from typing import Any

import yaml
from huggingface_hub import ModelCard
from markupsafe import Markup

from qtool.common.errors import InputError
from qtool.common.redaction import redacted
from qtool.common.validation import read_text
from qtool.outputs.catalog import LAYOUTS
from qtool.pages.rendering import render
from qtool.schema.report import Report, TextEntry

CARD_FILE = "README.md"
_INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")
_LIMIT_BYTES = 1 << 20


def model_card(report: Report, source_card: Path | None) -> str:
    hub_id, inherited = _hub_id(report), _inherited(source_card) if source_card else {}
    metadata = ({"base_model": hub_id} if hub_id else {}) | {"base_model_relation": "quantized"} | inherited
    metadata["tags"] = list(dict.fromkeys(["qtool", report.format]))
    if library := LAYOUTS[report.format].library_name:
        metadata["library_name"] = library
    is_tried_in_vllm = "vllm" in report.runs_on and report.runs_on["vllm"].claims[0].basis == "tested"
    command = "vllm serve {folder}" if is_tried_in_vllm else LAYOUTS[report.format].running_command
    folder = Path(report.output).resolve().name
    code = report.loading_code.replace(repr(report.output), repr(folder)).replace("; ", "\n\n", 1)
    return render(
        "card.md",
        report=report,
        command=command and command.format(folder="."),
        metadata=Markup(redacted(yaml.safe_dump(metadata, sort_keys=False))),
        adapter=report.adapter and (report.adapter if report.adapter_revision else PurePath(report.adapter).name),
        source=hub_id or PurePath(report.source).name,
        source_card=source_card and source_card.name,
        has_licence="license" in inherited,
        code=Markup(redacted(code)),  # the folder's name is in it as a literal, which cannot end the line or the fence
        data={"Calibrated on": _data(report.calibration_text), "Measured on": _data(report.evaluation_text)},
    )


def _hub_id(report: Report) -> str | None:
    """The hub refuses a `base_model` that is no id. A folder in its cache has one."""
    cached = re.search(r"models--([\w.-]+?)--([\w.-]+)/snapshots/[0-9a-f]{40}$", PurePath(report.source).as_posix())
    return report.source if report.revision else cached and f"{cached[1]}/{cached[2]}"


def _inherited(card: Path) -> dict[str, Any]:
    """Nothing, from a card that cannot be read: ours then says that the licence is not known."""
    try:
        stated = ModelCard(read_text(card, "card", _LIMIT_BYTES), ignore_metadata_errors=True).data
    except (InputError, yaml.YAMLError, ValueError, TypeError, RecursionError):
        return {}
    return {key: value for key in _INHERITED if _is_text(value := stated.get(key))}


def _is_text(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(isinstance(part, str) for part in value))


def _data(entry: TextEntry | None) -> str | None:
    if entry is None or entry.file is None:
        return entry.description if entry else None
    name = entry.file if entry.file.startswith("hf:") else PurePath(entry.file).name
    return f"{entry.windows} samples from {name}"
