"""The model card. It is meant for publishing, so it names no local path and quotes no text."""

from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

import yaml
from markupsafe import Markup

from qtool.common.redaction import redacted
from qtool.outputs.catalog import LAYOUTS
from qtool.pages.rendering import render
from qtool.schema.report import Report, TextEntry
from qtool.storage.origin import Origin

_INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")
_TAGS_OF_OTHER_FILES = {"safetensors", "onnx", "openvino", "pytorch", "tf", "jax", "transformers", "transformers.js"}


def model_card(report: Report, origin: Origin, source_card: str | None, commands: Mapping[str, str]) -> str:
    """`source_card` is a file beside this card. `commands` run the model from its own folder, by program."""
    is_tried_in_vllm = "vllm" in report.runs_on and report.runs_on["vllm"].claims[0].basis == "tested"
    folder = Path(report.output).resolve().name
    code = report.loading_code.replace(repr(report.output), repr(folder)).replace("; ", "\n\n", 1)
    return render(
        "card.md",
        report=report,
        commands=[Markup(line) for line in (*commands.values(), *["vllm serve ."] * is_tried_in_vllm)],
        metadata=Markup(redacted(yaml.safe_dump(_metadata(report, origin), sort_keys=False))),
        adapter=report.adapter and (report.adapter if report.adapter_revision else PurePath(report.adapter).name),
        source=origin.hub_id or PurePath(report.source).name,
        source_card=source_card,
        has_licence="license" in origin.stated,
        code=Markup(redacted(code)),  # the folder's name is in it as a literal, which cannot end the line or the fence
        data={"Calibrated on": _data(report.calibration_text), "Measured on": _data(report.evaluation_text)},
    )


def _metadata(report: Report, origin: Origin) -> dict[str, Any]:
    bases, stated_tags = origin.base_models, origin.stated.get("tags", [])
    metadata: dict[str, Any] = {"base_model": bases if len(bases) > 1 else bases[0]} if bases else {}
    metadata["base_model_relation"] = origin.relation
    metadata |= {key: origin.stated[key] for key in _INHERITED if key in origin.stated}
    inherited = [stated_tags] if isinstance(stated_tags, str) else stated_tags
    still_true = (tag for tag in inherited if tag not in _TAGS_OF_OTHER_FILES and tag not in LAYOUTS)
    metadata["tags"] = list(dict.fromkeys(["qtool", report.format, "quantized", *still_true]))
    if library := LAYOUTS[report.format].library_name:
        metadata["library_name"] = library
    return metadata


def _data(entry: TextEntry | None) -> str | None:
    if entry is None or entry.file is None:
        return entry.description if entry else None
    name = entry.file if entry.file.startswith("hf:") else PurePath(entry.file).name
    return f"{entry.windows} samples from {name}"
