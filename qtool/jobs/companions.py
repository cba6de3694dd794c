"""The files that go with the weights: the config, the source's own, the card and the page."""

import itertools
import shutil
from pathlib import Path
from typing import Any

from qtool.pages.card import model_card
from qtool.pages.report_page import PAGE_FILE, report_page
from qtool.planning.plan import Plan
from qtool.schema.recipe import RECIPE_FILE
from qtool.schema.report import Report
from qtool.storage.checkpoint import CONFIG_FILE, INDEX_FILE, write_json
from qtool.storage.origin import CARD_FILE, Origin, source_card
from qtool.storage.source import Source


def write_companions(plan: Plan, folder: Path) -> None:
    """After the weights, so that nothing can open a folder that lacks some."""
    source, outline, manifest = plan.model.source, plan.model.outline, plan.manifest
    if index := manifest.layout.index(manifest.specs, manifest.shard_bytes):
        write_json(folder / INDEX_FILE, index)
    # A file that was removed during the run is no reason to lose the run.
    for file in (file for file in source.side_files if (source.folder / file).exists()):
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source.folder / file, folder / (_kept_as(source) if file == source_card(source) else file))
    if plan.chooses_its_recipe:
        (folder / RECIPE_FILE).write_text(plan.recipe.to_yaml(), encoding="utf-8")
    config = outline.output_config(source.folder) | manifest.layout.config_additions(manifest.formats, outline)
    write_json(folder / CONFIG_FILE, config | {"quantization_config": _quantization_config(plan)})


def _quantization_config(plan: Plan) -> dict[str, Any]:
    """The first model's. In a set, each variant then states where its own differs."""
    configs = [manifest.layout.describe(manifest.formats, plan.model.outline) for manifest in plan.manifests]
    differing = [key for key in configs[0] if any(config[key] != configs[0][key] for config in configs)]
    variants = {config["variant"]: {key: config[key] for key in differing} for config in configs if differing}
    return {"quant_method": plan.manifest.layout.name, **configs[0], **({"variants": variants} if variants else {})}


def write_pages(plan: Plan, report: Report, folder: Path) -> None:
    source, manifest = plan.model.source, plan.manifest
    kept = _kept_as(source) if (folder / _kept_as(source)).exists() else None
    card = model_card(report, Origin.of(source), kept, manifest.layout.commands(".", manifest.files))
    (folder / CARD_FILE).write_text(card, encoding="utf-8")
    (folder / PAGE_FILE).write_text(report_page(report), encoding="utf-8")


def _kept_as(source: Source) -> str:
    names = ("SOURCE_" * count + CARD_FILE for count in itertools.count(1))
    return next(name for name in names if name not in source.side_files)
