"""The files that go with the weights: the config, the source's own, the card and the page."""

import itertools
import shutil
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from qtool.model.outline import BARE_LAYERS_KEY
from qtool.model.skeleton import Skeleton
from qtool.pages.card import CARD_FILE, model_card
from qtool.pages.report_page import PAGE_FILE, report_page
from qtool.planning.plan import Plan
from qtool.planning.stock_loader import needs_unpacking
from qtool.recipe import RECIPE_FILE
from qtool.report import Report
from qtool.storage.checkpoint import CONFIG_FILE, read_json, write_json
from qtool.storage.shards import write_index
from qtool.storage.side_files import REPORT_FILE


def write_companions(plan: Plan, folder: Path) -> None:
    """After the weights, so that nothing can open a folder that lacks some."""
    write_index(folder, plan.specs, plan.shards)
    for file in set(plan.source.side_files) - {REPORT_FILE}:
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(plan.source.folder / file, folder / (_kept_as(plan) if file == _source_card(plan) else file))
    if plan.options.has_budget:
        (folder / RECIPE_FILE).write_text(plan.recipe.to_yaml(), encoding="utf-8")
    outline = plan.outline
    if isinstance(outline, Skeleton):
        config = read_json(plan.source.folder / CONFIG_FILE)
        if not outline.model.all_tied_weights_keys:
            config["tie_word_embeddings"] = False
            if "tie_word_embeddings" in (config.get("text_config") or {}):
                config["text_config"]["tie_word_embeddings"] = False
        if not outline.is_remote:
            config["architectures"] = [type(outline.model).__name__]
    else:
        layers = outline.layers.values()
        config = {BARE_LAYERS_KEY: {outline.stored[layer.weight_key]: asdict(layer) for layer in layers}}
    write_json(folder / CONFIG_FILE, config | {"quantization_config": _quantization_config(plan)})


def write_pages(plan: Plan, report: Report, folder: Path) -> None:
    source_card = folder / _kept_as(plan) if _source_card(plan) else None
    (folder / CARD_FILE).write_text(model_card(report, source_card), encoding="utf-8")
    (folder / PAGE_FILE).write_text(report_page(report), encoding="utf-8")


def _source_card(plan: Plan) -> str | None:
    return min((file for file in plan.source.side_files if file.lower() == CARD_FILE.lower()), default=None)


def _kept_as(plan: Plan) -> str:
    names = ("SOURCE_" * count + CARD_FILE for count in itertools.count(1))
    return next(name for name in names if name not in plan.source.side_files)


def _quantization_config(plan: Plan) -> dict[str, Any]:
    formats, layers, switches = dict(plan.formats), dict(plan.outline.layers), {}
    if isinstance(plan.outline, Skeleton) and plan.layout.loader_package:
        for name, alias in plan.outline.text_only_names.items():
            layers[alias] = replace(layers[name], name=alias)
            if name in formats:
                formats[alias] = formats[name]
        if needs_unpacking(plan.outline, plan.formats, plan.layout):
            switches["dequantize"] = True
    return {"quant_method": plan.layout.name, **plan.layout.describe(formats, layers), **switches}
