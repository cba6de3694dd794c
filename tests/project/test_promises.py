"""What earlier releases offered, and what users stored with them. Add to the golden files; never change them."""

import json
import lzma
import pickle
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from folders import edit_json, failures, reseal
from golden.make import IDS, make_source, surface
from golden.make_pickles import INDICES, INPUT

import qtool
from qtool.batch.jobs_file import read_jobs
from qtool.storage.source import open_source

GOLDEN = Path(__file__).parents[1] / "golden"
FINGERPRINT_OF_0_2 = "3674c4343a51b7a23f5ed3f14a5759bff91f61679a7d4e434545989215846021"


def stored(pattern):
    return [pytest.param(path, id=str(path.relative_to(GOLDEN))) for path in sorted(GOLDEN.glob(pattern))]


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


def test_the_command_of_a_0_2_folder_still_finds_its_work_done(tmp_path, monkeypatch):
    """A hub source, whose identity is its commit. The fingerprint is the one that 0.2.0 gave this job."""
    make_source(tmp_path / "source")
    local = open_source(tmp_path / "source")
    monkeypatch.setattr(
        "qtool.planning.plan.open_model", lambda *args, **flags: replace(local, name="a/b", revision="c0ffee")
    )
    job = {
        "method": "gptq",
        "output": tmp_path / "out",
        "device": "cpu",
        "samples": 4,
        "seq_len": 32,
        "eval_samples": 2,
    }
    qtool.quantize("a/b", **job)

    def as_0_2_wrote_it(report):
        report["run"].update(fingerprint=FINGERPRINT_OF_0_2, finishing_fingerprint=None, versions={"qtool": "0.2.0"})
        report["recipe"].update(
            description="int4 with compensated rounding and no scaling. Calibrates on text.", max_kl=1.5
        )
        report.update(max_kl=1.5, gate="max_kl")

    edit_json(tmp_path / "out/qtool-report.json", as_0_2_wrote_it)
    reseal(tmp_path / "out")
    assert "were kept" in qtool.quantize("a/b", **job).notes[-1]
    assert "were kept" in qtool.quantize("a/b", **job | {"eval_samples": 3}).notes[-1]
    with pytest.raises(qtool.InputError, match="--overwrite"):
        qtool.quantize("a/b", **job | {"samples": 5})
