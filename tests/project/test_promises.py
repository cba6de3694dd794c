"""What earlier releases offered, and what users stored with them. Add to the golden files; never change them."""

import io
import json
import lzma
import pickle
from pathlib import Path

import gguf
import pytest
import torch
from folders import failures
from golden.make import IDS, OF_THE_WIDE_SOURCE, make_source, surface
from golden.make_pickles import INDICES, INPUT

import qtool
from qtool.batch.jobs_file import read_jobs
from qtool.schema.options import DEFAULT_METHOD

GOLDEN = Path(__file__).parents[1] / "golden"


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


@pytest.fixture(scope="module")
def wide_source(tmp_path_factory):
    make_source(folder := tmp_path_factory.mktemp("wide"), width=256)
    return folder


@pytest.mark.parametrize("file", stored("*/compressed-tensors/qtool-report.json"))
def test_a_report_still_has_every_key(file, tiny_source, tmp_path):
    new = qtool.quantize(tiny_source, "gptq", tmp_path / "out", samples=4, seq_len=32, eval_samples=2)
    of_a_removed_step = {".recipe.tuning_steps", ".recipe.refinements"}
    assert keys(json.loads(file.read_text())) - of_a_removed_step <= keys(json.loads(new.to_json()))


@pytest.mark.parametrize("file", stored("0.4.0/gguf/model.gguf"))
def test_gguf_metadata_keeps_its_order_so_that_a_finished_result_is_recognized(file, tiny_source, tmp_path):
    qtool.quantize(tiny_source, "int4", tmp_path / "out", format="gguf", no_eval=True)
    assert list(gguf.GGUFReader(tmp_path / "out/model.gguf").fields) == list(gguf.GGUFReader(file).fields)


@pytest.mark.parametrize("report", stored("*/*/qtool-report.json"))
def test_a_stored_folder_verifies_and_computes_what_it_did(report):
    folder = report.parent
    assert failures(qtool.verify(folder, quick=True)) == {}
    expected = json.loads(folder.with_name("logits.json").read_text())[folder.name]
    assert qtool.load(folder).float()(torch.tensor(IDS)).logits[0, -1, :8].tolist() == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("recipe", stored("**/*recipe*.yaml"))
def test_a_stored_recipe_plans(recipe, tiny_source, wide_source, tmp_path):
    source = wide_source if recipe.parent.name in OF_THE_WIDE_SOURCE else tiny_source
    layout = "gguf" if recipe.parent.name.startswith("gguf") else "auto"
    assert qtool.quantize(source, output=tmp_path / "out", recipe=recipe, format=layout, device="meta").ok


@pytest.mark.parametrize("file", stored("*/statistics/model.stats"))
def test_stored_statistics_give_the_model_that_their_data_gives(file, tmp_path):
    source = file.with_name("source")
    flags = {"method": "fast", "bits": 4.5, "format": "qtool", "eval_samples": 8, "seq_len": 32}
    from_the_file = qtool.quantize(source, output=tmp_path / "file", stats=file, **flags)
    direct = qtool.quantize(source, output=tmp_path / "direct", samples=4, **flags)
    assert from_the_file.predicted_kl == pytest.approx(direct.predicted_kl, rel=0.1)
    assert from_the_file.evaluation.kl == pytest.approx(direct.evaluation.kl, rel=0.1)


@pytest.mark.parametrize("file", stored("*/jobs.yaml"))
def test_a_stored_batch_file_means_what_it_did(file):
    recorded = file.with_suffix(".json").read_text()
    # No stored file names awq. It was the default, and a job that names no method gets today's.
    expected = json.loads(recorded.replace("awq", DEFAULT_METHOD))
    assert [
        job.model_dump(mode="json", include=set(old)) for job, old in zip(read_jobs(file), expected, strict=True)
    ] == expected


class Ignored:
    def __init__(self, *arguments):
        pass

    def __setstate__(self, state):
        pass


class ModelsOnly(pickle.Unpickler):
    """The files also hold reports and errors, of which only the JSON is a stored format."""

    def find_class(self, module, name):
        is_no_model = module in ("qtool.errors", "qtool.report", "qtool.jobs.compare_modules")
        return Ignored if is_no_model else super().find_class(module, name)


@pytest.mark.parametrize("file", stored("*/objects.pickle.xz"))
def test_pickled_models_open_and_compute_what_they_did(file):
    objects = ModelsOnly(io.BytesIO(lzma.decompress(file.read_bytes()))).load()
    for name, (module, expected) in objects.items():
        if name.startswith("module"):
            torch.testing.assert_close(module(INPUT), expected)
    (bags, pooled), (tensor, values) = objects["bags"], objects["tensor"]
    torch.testing.assert_close(bags({"songs": (INDICES[0], torch.tensor([0]))})["songs"], pooled)
    assert torch.equal(tensor.dequantize(), values)
