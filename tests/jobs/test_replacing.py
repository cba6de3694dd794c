"""What a result keeps when it is replaced or evaluated again, and what goes with it."""

import os
import shutil
import stat
from pathlib import Path

import pytest
from folders import edit_json
from small_models import QUICK

import qtool


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def records_with(text):
    pages = Path(os.environ["HF_ASSETS_CACHE"]).rglob("qtool-report.json")
    return [page for page in pages if text in page.read_text()]


@pytest.mark.parametrize("flags", [{"overwrite": True}, {"eval_samples": 2}], ids=["replaced", "evaluated again"])
def test_modes_are_kept(flags, source_of, result):
    (result / "notes/old").mkdir(parents=True)
    (result / "notes/plan.txt").write_text("mine")
    modes = {".": 0o700, "notes": 0o700, "notes/old": 0o750, "model.safetensors": 0o600, "config.json": 0o640}
    for name, wanted in modes.items():
        (result / name).chmod(wanted)
    qtool.quantize(source_of(), "int4", result, **QUICK | flags)
    assert {name: mode(result / name) for name in modes} == modes


def test_an_empty_private_folder_stays_private(source_of, tmp_path):
    (tmp_path / "out").mkdir(mode=0o700)
    qtool.quantize(source_of(), "int4", tmp_path / "out", no_eval=True)
    assert mode(tmp_path / "out") == 0o700


def test_an_edited_report_is_kept(source_of, result):
    edit_json(result / "qtool-report.json", lambda report: report["notes"].append("Checked by me."))
    edited = (result / "qtool-report.json").read_bytes()
    qtool.quantize(source_of(), "int8", result, overwrite=True, no_eval=True)
    assert (result / "qtool-report.json.changed").read_bytes() == edited


def test_a_replaced_result_s_private_record_goes_with_it(source_of, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text(secret := "A prompt of test_replacing's own")
    for _ in range(3):
        qtool.quantize(source_of(), "int4", tmp_path / "out", prompts=prompts, overwrite=True, **QUICK)
    assert len(records_with(secret)) == 1
    shutil.copytree(tmp_path / "out", tmp_path / "copy")
    qtool.quantize(source_of(), "int8", tmp_path / "copy", overwrite=True, no_eval=True)
    assert len(records_with(secret)) == 1  # the original still needs it
    qtool.quantize(source_of(), "int8", tmp_path / "out", overwrite=True, no_eval=True)
    assert records_with(secret) == []


@pytest.mark.parametrize(("layout", "file"), [("gguf", "model.gguf"), ("auto", "model.safetensors")])
def test_weights_that_are_a_relative_link_are_evaluated_again_and_stay_a_link(layout, file, source_of, tmp_path):
    qtool.quantize(source_of(), "int4", out := tmp_path / "out", format=layout, no_eval=True)
    (out / file).rename(tmp_path / "blob")
    (out / file).symlink_to("../blob")
    assert qtool.quantize(source_of(), "int4", out, format=layout, **QUICK).evaluation.kl < 0.1
    assert str((out / file).readlink()) == "../blob" and qtool.verify(out, quick=True).ok


def test_the_user_s_modelfile_outlives_a_new_result_and_is_no_damage(source_of, tmp_path):
    job = {"output": tmp_path / "out", "format": "gguf", "no_eval": True, "overwrite": True}
    qtool.quantize(source_of(), "int4", **job)
    qtool.quantize(source_of(), "int4", context=64, **job)
    assert "num_ctx 64" in (tmp_path / "out/Modelfile").read_text()
    (tmp_path / "out/Modelfile").write_text(own := "FROM ./model.gguf\nSYSTEM Be brief.\n")
    assert qtool.verify(tmp_path / "out", quick=True).ok
    assert "Your own Modelfile" in qtool.quantize(source_of(), "int8", **job).notes[-1]
    assert (tmp_path / "out/Modelfile").read_text() == own
