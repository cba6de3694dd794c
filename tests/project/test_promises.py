"""What earlier releases offered, and what users stored with them. Add to the golden files; never change them."""

import inspect
import json
import lzma
import pickle
from pathlib import Path

import pytest
import torch
import typer
from folders import failures
from golden.make import IDS, make_source
from golden.make_pickles import INDICES, INPUT

import qtool
from qtool import cli
from qtool.batch.jobs_file import read_jobs
from qtool.schema.recipe import shipped_recipes

GOLDEN = Path(__file__).parents[1] / "golden"


def stored(pattern):
    return [pytest.param(path, id=str(path.relative_to(GOLDEN))) for path in sorted(GOLDEN.glob(pattern))]


def surface():
    commands = typer.main.get_command(cli.app).commands
    callables = {name: getattr(qtool, name) for name in qtool.__all__ if inspect.isfunction(getattr(qtool, name))}
    return {
        "names": qtool.__all__,
        "methods": list(shipped_recipes()),
        **{
            f"qtool {name}": [flag for each in command.params for flag in each.opts]
            for name, command in commands.items()
        },
        **{f"{name}()": list(inspect.signature(function).parameters) for name, function in callables.items()},
    }


@pytest.mark.parametrize("file", stored("*/surface.json"))
def test_every_public_name_flag_and_argument_is_still_there(file):
    now = surface()
    for part, names in json.loads(file.read_text()).items():
        assert set(names) <= set(now[part]), part
        if part.endswith("()"):
            positional = [name for name in names if name not in ("flags", "options")]
            assert now[part][: len(positional)] == positional


def keys(value, place=""):
    if isinstance(value, dict) and not place.endswith(("files", "left_out", "versions")):
        return {found for key, part in value.items() for found in {f"{place}.{key}", *keys(part, f"{place}.{key}")}}
    return keys(value[0], place) if isinstance(value, list) and value else set()


@pytest.fixture(scope="module")
def tiny_source(tmp_path_factory):
    make_source(folder := tmp_path_factory.mktemp("tiny"))
    return folder


@pytest.mark.parametrize("file", stored("*/compressed-tensors/qtool-report.json"))
def test_a_report_still_has_every_key(file, tiny_source, tmp_path):
    new = qtool.quantize(tiny_source, "gptq", tmp_path / "out", samples=4, seq_len=32, eval_samples=2)
    assert keys(json.loads(file.read_text())) <= keys(json.loads(new.to_json()))


@pytest.mark.parametrize("folder", stored("*.*.*/*/"))
def test_a_stored_folder_verifies_and_computes_what_it_did(folder):
    assert failures(qtool.verify(folder, quick=True)) == {}
    expected = json.loads(folder.with_name("logits.json").read_text())[folder.name]
    assert qtool.load(folder).float()(torch.tensor(IDS)).logits[0, -1, :8].tolist() == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("recipe", stored("**/*recipe.yaml"))
def test_a_stored_recipe_plans(recipe, tiny_source, tmp_path):
    assert qtool.quantize(tiny_source, output=tmp_path / "out", recipe=recipe, device="meta").ok


@pytest.mark.parametrize("file", stored("*/jobs.yaml"))
def test_a_stored_batch_file_means_what_it_did(file):
    expected = json.loads(file.with_suffix(".json").read_text())
    assert [
        job.model_dump(mode="json", include=set(old)) for job, old in zip(read_jobs(file), expected, strict=True)
    ] == expected


@pytest.mark.parametrize("file", stored("*/objects.pickle.xz"))
def test_stored_pickles_open_and_compute_what_they_did(file):
    objects = pickle.loads(lzma.decompress(file.read_bytes()))
    for name, (module, expected) in objects.items():
        if name.startswith("module"):
            torch.testing.assert_close(module(INPUT), expected)
    (bags, pooled), (tensor, values) = objects["bags"], objects["tensor"]
    torch.testing.assert_close(bags({"songs": (INDICES[0], torch.tensor([0]))})["songs"], pooled)
    assert torch.equal(tensor.dequantize(), values)
    kinds = {"comparison": qtool.Comparison, "error": qtool.InputError, "verdict": qtool.Verdict}
    assert all(isinstance(objects[name][0], kind) for name, kind in kinds.items())
    stored_report = qtool.Report.model_validate_json((file.parent / "compressed-tensors/qtool-report.json").read_text())
    assert objects["report"][0].to_json() == stored_report.to_json()
