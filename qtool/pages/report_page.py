"""Renders `qtool-report.html` and the page of `qtool compare`. Each is one file that needs no network or script."""

from pathlib import Path
from typing import NamedTuple

import yaml

from qtool.model.layers import is_within
from qtool.pages import phrases
from qtool.pages.plots import Point, kl_spread, size_against_kl
from qtool.pages.rendering import render
from qtool.schema.recipe import with_yaqa_by_name
from qtool.schema.report import Evaluation, Ranking, Report

PAGE_FILE = "qtool-report.html"


class HeatMap(NamedTuple):
    titles: dict[str, str]
    """The column title for each layer's name within its block."""
    rows: dict[str, dict[str, float | None]]
    largest: float


def report_page(whole: Report) -> str:
    """Returns the HTML report. For a set, it has a table of all the models, and the details of the first."""
    reports = whole.by_variant()
    report = next(iter(reports.values()))
    found = report.evaluation
    charts = {}
    points = [
        Point(name or "quantized", each.output_bytes, each.evaluation.kl, each.evaluation.kl_stderr, stands_out=True)
        for name, each in reports.items()
        if each.evaluation and each.evaluation.kl is not None
    ]
    if found and found.kl is not None:
        float_point = Point("float", report.source_bytes, 0, None, stands_out=False)
        charts = {"size": size_against_kl([float_point, *points]), "spread": kl_spread(found.kl_histogram)}
    recipe = yaml.safe_dump(with_yaqa_by_name(report.recipe), sort_keys=False)
    heat = found and _heat_map(found)
    return render("report.html", whole=whole, report=report, charts=charts, heat=heat, recipe=recipe)


def ranking_page(ranking: Ranking) -> str:
    points = [
        Point(str(place), each.output_bytes, each.kl, each.kl_stderr, each.best_for_size)
        for place, each in enumerate(ranking.folders, 1)
        if each.kl is not None
    ]
    return render("ranking.html", ranking=ranking, chart=size_against_kl(points) if points else None)


def is_ranking_page(path: Path) -> bool:
    with path.open("rb") as file:
        return b"<title>qtool compare: " in file.read(1024)


def _heat_map(evaluation: Evaluation) -> HeatMap:
    rows = {}
    for block in evaluation.blocks:
        within = (layer for layer in evaluation.layers if is_within(layer.name, block.name))
        rows[block.name] = {layer.name.removeprefix(f"{block.name}."): layer.error for layer in within}
    roles = dict.fromkeys(role for row in rows.values() for role in row)
    leaves = phrases.names_by((role.rpartition(".")[2].removesuffix("_proj"), role) for role in roles)
    short = {names[0]: leaf for leaf, names in leaves.items() if len(names) == 1}
    largest = max((layer.error or 0 for layer in evaluation.layers), default=0)
    return HeatMap({role: short.get(role, role) for role in roles}, rows, largest or 1)
