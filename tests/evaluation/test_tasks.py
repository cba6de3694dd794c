import json
import random
from statistics import fmean, stdev

import pytest
import torch
import yaml
from small_models import QUICK, tokenizer
from transformers import AutoModelForCausalLM

import qtool
from qtool.inputs.builtin import builtin_text

WORDS = [word for word in builtin_text("evaluation").split()[:2000] if word.isalpha()]


@pytest.fixture
def task(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    draw = random.Random(0)
    rows = [
        {"q": " ".join(draw.sample(WORDS, 4)), "options": draw.sample("abcdefgh", 3), "right": 0} for _ in range(60)
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = {
        "task": "letters",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "q",
        "doc_to_choice": "options",
        "doc_to_target": "right",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "letters.yaml").write_text(yaml.safe_dump(settings))
    return tmp_path / "letters.yaml", rows


@torch.no_grad()
def right_answers(folder, rows):
    model = AutoModelForCausalLM.from_pretrained(folder)

    def likelihood(question, option):
        asked, ids = (
            len(tokenizer()(question).input_ids),
            tokenizer()(f"{question} {option}", return_tensors="pt").input_ids,
        )
        return model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[asked - 1 :].sum()

    return [int(torch.stack([likelihood(row["q"], each) for each in row["options"]]).argmax() == 0) for row in rows]


@pytest.mark.slow
def test_scores_are_paired_and_are_those_of_stock_transformers(task, source_of, command, tmp_path):
    (file, rows), source = task, source_of(tie_word_embeddings=False, initializer_range=0.2)
    (score,) = qtool.quantize(source, "int4", tmp_path / "out", tasks=str(file), **QUICK).evaluation.tasks
    before, after = right_answers(source, rows), right_answers(tmp_path / "out", rows)
    changes = [new - old for old, new in zip(before, after, strict=True)]
    assert (score.task, score.samples, any(changes)) == ("letters", 60, True)
    expected = fmean(before), fmean(after), fmean(map(abs, changes)), stdev(changes) / 60**0.5
    assert (score.float, score.quantized, score.flipped, score.difference_stderr) == pytest.approx(expected)
    checked = command("verify", "out", "--tasks", "letters.yaml")
    assert "letters (acc)" in checked.out and "%|" not in checked.err
    ranked = command("compare", "out", "--tasks", file, "--task-samples", 9, "--seq-len", 32, "--json").json["folders"]
    assert ranked[0]["tasks"][0]["samples"] == 9


@pytest.mark.parametrize(
    ("name", "message"), [("absent.yaml", "no task file"), ("letters.yaml", "Cannot load"), ("arc_eazy", "'arc_easy'")]
)
@pytest.mark.slow
def test_a_bad_task_is_refused_in_the_plan(name, message, task, source_of, command, tmp_path):
    (tmp_path / "rows.jsonl").unlink()
    done = command("plan", source_of(), "--tasks", name)
    assert (done.code, message in done.err) == (2, True), done.err
