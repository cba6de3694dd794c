"""Renders the model card. It is meant for publishing, so it is made from the public report."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import yaml
from markupsafe import Markup

from qtool.common.redaction import redacted
from qtool.outputs.catalog import LAYOUTS
from qtool.outputs.loader_rules import OWN_LOADING
from qtool.pages.file_table import ModelFile, by_size, model_files
from qtool.pages.phrases import names_by
from qtool.pages.recommendations import example_model, recommendations
from qtool.pages.rendering import render
from qtool.pages.server_commands import hub_tag, server_commands
from qtool.schema.report import Report
from qtool.storage.origin import Origin

_INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")
_TAGS_OF_OTHER_FILES = {"safetensors", "onnx", "openvino", "pytorch", "tf", "jax", "transformers", "transformers.js"}
_SPLIT = re.compile(r"-\d+-of-\d+\.gguf$")
_OF_OTHER_INPUTS = re.compile(r"(?i)image|vision|visual|video|audio|multi-?modal|any-to-any|\bvlm?\b|\bocr\b")


def model_card(
    report: Report,
    origin: Origin,
    source_card: str | None,
    commands: Sequence[Mapping[str, str]],
    *,
    is_blinded: bool,
    keeps_packed: str | None,
) -> str:
    """Returns the model card as Markdown. `commands` run each of its models from the folder, by program.

    `source_card` is a file beside this card. `is_blinded` is true if the source takes images and the result does not.
    `keeps_packed` is a line of Python that keeps the weights packed in transformers.
    """
    in_vllm = report.runs_on.get("vllm")
    served = {"vllm": in_vllm.command} if in_vllm and in_vllm.command and in_vllm.claims[0].basis == "tested" else {}
    models = model_files(report)
    shown = example_model(models)
    is_split = _SPLIT.search(shown.file)  # Ollama fetches no split files
    code = OWN_LOADING.format(arguments=f"'.', gguf_type={shown.variant!r}") if shown.variant else report.loading_code
    return render(
        "card.md",
        report=report,
        models=by_size(models),
        advice=recommendations(models),
        server=server_commands(models),
        commands={**commands[models.index(shown)], **served},
        ollama_tag=None if is_split else hub_tag(shown, models) or shown.file,
        caches=names_by((each.report.fit.kv_cache, each.label) for each in by_size(models) if each.report.fit),
        failing=_with_a_failed_call(models),
        metadata=Markup(redacted(yaml.safe_dump(_metadata(report, origin, is_blinded), sort_keys=False))),
        name=origin.name,
        source_card=source_card,
        has_licence="license" in origin.stated,
        code=Markup(code.replace("; ", "\n\n", 1)),
        keeps_packed=keeps_packed and Markup(keeps_packed),
    )


def _with_a_failed_call(models: Sequence[ModelFile]) -> ModelFile | None:
    """Returns the smallest model that fails a tool call which the float model gets right."""
    for model in by_size(models):
        found = model.report.evaluation
        if found and found.tool_calls and found.tool_calls.failure:
            return model
    return None


def _metadata(report: Report, origin: Origin, is_blinded: bool) -> dict[str, Any]:
    bases = origin.base_models
    stated_tags = origin.stated.get("tags", [])
    metadata: dict[str, Any] = {"base_model": bases if len(bases) > 1 else bases[0]} if bases else {}
    metadata["base_model_relation"] = origin.relation
    metadata |= {key: origin.stated[key] for key in _INHERITED if key in origin.stated}
    inherited = [stated_tags] if isinstance(stated_tags, str) else stated_tags
    still_true = (tag for tag in inherited if tag not in _TAGS_OF_OTHER_FILES and tag not in LAYOUTS)
    if is_blinded:
        still_true = (tag for tag in list(still_true) if not _OF_OTHER_INPUTS.search(str(tag)))
        metadata["pipeline_tag"] = "text-generation"
    metadata["tags"] = list(dict.fromkeys(["qtool", report.format, "quantized", *still_true]))
    if library := LAYOUTS[report.format].library_name:
        metadata["library_name"] = library
    return metadata
