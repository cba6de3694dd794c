"""The output folder is what people upload. Every path and text that a user can give holds a canary."""

import json
import random
import shutil
from pathlib import Path

import gguf
import pytest
import transformers
from folders import edit_config, edit_json
from huggingface_hub import ModelCard
from small_models import QUICK, small_adapter

import qtool
from qtool.inputs.builtin import builtin_text
from qtool.outputs.catalog import LAYOUTS
from qtool.schema.report import write_report

CANARY = "canary"
WORDS = builtin_text("evaluation").split()[:600]

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def private_text(draw, words=30):
    """Any few tokens of it have the canary among them."""
    return " ".join(f"{word} {CANARY}" for word in draw.sample(WORDS, words))


def leaks(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return [path.name for path in files if CANARY.encode() in path.name.encode() + path.read_bytes().lower()]


def planted(source, home, draw, recipe):
    """The source, and flags, of a job in which everything is private."""
    source = shutil.copytree(source, home / f"{CANARY}-model")
    path = draw.choice([f"{CANARY}/v2", f"/home/{CANARY}/v2", f"C:\\Users\\{CANARY}\\v2", f"../{CANARY}"])
    edit_config(source, _name_or_path=path, output_dir=f"runs/{CANARY}", trainer={"args": [f"--data={home}/a"]})
    edit_json(source / "tokenizer_config.json", lambda it: it.update(name_or_path=path, cache_dir=str(home)))
    edit_json(source / "generation_config.json", lambda it: it.update(_name_or_path=path))
    (source / "README.md").write_text(f"---\nlicense: mit\nbase_model: {home}\n---\nTuned from [{home}]({home}).")
    (source / f"{CANARY}-notes.txt").write_text(CANARY)
    small_adapter(source, home / f"{CANARY}-lora")
    (data := home / f"{CANARY}-data").mkdir()
    rows = [{f"{CANARY} text": private_text(draw), f"{CANARY} id": number} for number in range(6)]
    for name, part in ((f"{CANARY}-a.jsonl", rows[:4]), (f"{CANARY}-b.jsonl", rows[4:])):
        (data / name).write_text("\n".join(map(json.dumps, part)))
    (prompts := home / f"{CANARY}-prompts.txt").write_text(private_text(draw, 3))
    (own := home / f"{CANARY}.yaml").write_text(f"description: {CANARY}\nrounding: compensated\nscheme: {recipe}")
    flags = {"calib": data, "eval": data / f"{CANARY}-b.jsonl", "text_column": f"{CANARY} text", "prompts": prompts}
    return source, flags | {"recipe": own, "adapter": home / f"{CANARY}-lora", "samples": 100, "max_kl": 99} | QUICK


JOBS = {name: {"format": name} for name in LAYOUTS} | {"a set": {"gguf_type": "Q4_0,Q8_0"}, "a budget": {"bits": 5}}


@pytest.mark.parametrize("job", JOBS)
def test_no_canary_reaches_the_folder_and_the_user_still_has_everything(job, source_of, tmp_path):
    draw, home = random.Random(job), tmp_path / CANARY
    source, flags = planted(source_of(), home, draw, "{type: nf4}" if job == "bitsandbytes" else "{type: int4}")
    report = qtool.quantize(source, output=(out := home / f"{CANARY}-out"), **flags | JOBS[job])
    assert leaks(out) == []
    assert not any(str(tmp_path).encode() in path.read_bytes() for path in out.iterdir())
    assert ModelCard.load(out / "README.md").data.license == "mit"
    assert (report.source, report.calibration_text.file) == (str(source), str(flags["calib"]))
    prompt = flags["prompts"].read_text()
    assert report.evaluation.replies[0].prompt == prompt and report.evaluation.passages
    assert CANARY in Path(report.page).read_text() and not Path(report.page).is_relative_to(out)


def test_the_machine_that_made_a_folder_finds_its_source_and_no_other_does(source_of, tmp_path, monkeypatch):
    source, flags = planted(source_of(), tmp_path / CANARY, random.Random(0), "{type: int4}")
    made = qtool.quantize(source, output=tmp_path / "out", **flags)
    moved = (tmp_path / "out").rename(tmp_path / "moved")

    def evaluation(**given):
        return next(check for check in qtool.verify(moved, **given).checks if check.name == "evaluation")

    assert "as in the report" in evaluation().detail
    again = qtool.quantize(source, output=moved, **flags)
    assert (again.evaluation, again.source, again.output) == (made.evaluation, made.source, str(moved))
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(tmp_path / "another machine"))
    assert (evaluation().status, "--against" in evaluation().detail) == ("skipped", True)
    given = {key: flags[key] for key in ("adapter", "eval", "text_column", "eval_samples")}
    assert "as in the report" in evaluation(against=source, **given).detail


def test_a_task_file_s_name_and_path_stay_private(source_of, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    (tmp_path / "rows.jsonl").write_text(json.dumps({"q": CANARY, "options": ["a", "b"], "right": 0}))
    task = {"task": CANARY, "dataset_path": "json", "test_split": "test", "output_type": "multiple_choice"}
    task |= {"dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}}}
    task |= {"doc_to_text": "q", "doc_to_choice": "options", "doc_to_target": "right"}
    (file := tmp_path / f"{CANARY}.yaml").write_text(json.dumps(task))
    report = qtool.quantize(source_of(), "int4", tmp_path / "out", tasks=[str(file)], **QUICK)
    assert (report.evaluation.tasks[0].task, leaks(tmp_path / "out")) == (CANARY, [])


def test_the_same_command_takes_what_is_private_out_of_an_older_folder(source, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text(CANARY)
    report = qtool.quantize(source, "int4", out := tmp_path / "out", prompts=prompts, **QUICK)
    write_report(report.model_copy(update={"private_record": None}), out)  # the whole of it, as 0.3 wrote it
    assert leaks(out) == ["qtool-report.json"]
    again = qtool.quantize(source, "int4", out, no_eval=True, device="cpu")
    assert (leaks(out), again.evaluation) == ([], report.evaluation)


@pytest.mark.parametrize("is_cached", [False, True])
def test_a_config_s_origin_is_the_base_model_only_if_it_is_known_to_be_on_the_hub(
    is_cached, source, tmp_path, monkeypatch
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    if is_cached:
        shutil.copytree(source, tmp_path / "hub/models--acme--v2/snapshots/c0ffee")
    edit_config(source, _name_or_path="acme/v2")
    qtool.quantize(source, "int4", out := tmp_path / "out", format="gguf", no_eval=True)
    assert ModelCard.load(out / "README.md").data.base_model == ("acme/v2" if is_cached else None)
    assert ("general.base_model.0.name" in gguf.GGUFReader(out / "model.gguf").fields) == is_cached


def test_labels_and_tokens_that_look_like_paths_are_the_model_s_own(source, tmp_path):
    edit_config(source, id2label={"0": "/m/09x0r", "1": "/Arts/Music"})
    edit_json(source / "tokenizer_config.json", lambda it: it.update(pad_token="/", extra_special_tokens=["/no/think"]))
    qtool.quantize(source, "int4", out := tmp_path / "out", no_eval=True)
    assert transformers.AutoConfig.from_pretrained(out).id2label == {0: "/m/09x0r", 1: "/Arts/Music"}
    assert (out / "tokenizer_config.json").read_bytes() == (source / "tokenizer_config.json").read_bytes()


def test_a_cache_that_cannot_be_written_costs_only_the_record(source_of, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(tmp_path / "file"))
    report = qtool.quantize(source_of(), "int4", tmp_path / "out", no_eval=True)
    assert "HF_ASSETS_CACHE" in report.notes[-1] and qtool.verify(tmp_path / "out", quick=True).ok
