"""The files that go with the weights: the config, the source's own, the card and the page."""

import itertools
import shutil
from pathlib import Path

from qtool.pages.card import CARD_FILE, model_card
from qtool.pages.report_page import PAGE_FILE, report_page
from qtool.planning.plan import Plan
from qtool.schema.recipe import RECIPE_FILE
from qtool.schema.report import Report
from qtool.storage.checkpoint import CONFIG_FILE, write_json
from qtool.storage.shards import write_index
from qtool.storage.source import Source


def write_companions(plan: Plan, folder: Path) -> None:
    """After the weights, so that nothing can open a folder that lacks some."""
    write_index(folder, plan.manifest.specs, plan.manifest.shards)
    source = plan.model.source
    for file in _present(source):
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source.folder / file, folder / (_kept_as(source) if file == _source_card(source) else file))
    if plan.options.has_budget:
        (folder / RECIPE_FILE).write_text(plan.recipe.to_yaml(), encoding="utf-8")
    layout, outline = plan.manifest.layout, plan.model.outline
    quantization = {"quant_method": layout.name, **layout.describe(plan.manifest.formats, outline)}
    write_json(
        folder / CONFIG_FILE, outline.output_config(plan.model.source.folder) | {"quantization_config": quantization}
    )


def write_pages(plan: Plan, report: Report, folder: Path) -> None:
    kept = folder / _kept_as(plan.model.source)
    source_card = kept if kept.exists() else None
    (folder / CARD_FILE).write_text(model_card(report, source_card), encoding="utf-8")
    (folder / PAGE_FILE).write_text(report_page(report), encoding="utf-8")


def _present(source: Source) -> list[str]:
    """A file that was removed during the run is no reason to lose the run."""
    return [file for file in source.side_files if (source.folder / file).exists()]


def _source_card(source: Source) -> str | None:
    return min((file for file in _present(source) if file.lower() == CARD_FILE.lower()), default=None)


def _kept_as(source: Source) -> str:
    names = ("SOURCE_" * count + CARD_FILE for count in itertools.count(1))
    return next(name for name in names if name not in source.side_files)
