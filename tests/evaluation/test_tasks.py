import json
import random
from statistics import fmean, stdev

import pytest
import torch
import yaml
from small_models import QUICK, build, tokenizer
from transformers import AutoModelForCausalLM

import qtool
from qtool.evaluation.tasks import Tasks, paired_scores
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


def with_settings(file, name, **changes):
    changed = file.with_name(f"{name}.yaml")
    changed.write_text(yaml.safe_dump(yaml.safe_load(file.read_text()) | {"task": name} | changes))
    return changed


def harness_results(source, file):
    """Runs the stock harness on the float model."""
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    model = HFLM(AutoModelForCausalLM.from_pretrained(source), tokenizer=tokenizer())
    manager = TaskManager(include_path=str(file.parent), include_defaults=False)
    return simple_evaluate(model, tasks=[file.stem], task_manager=manager, bootstrap_iters=0)["results"]


def test_a_task_that_samples_flips_nothing_between_equal_models(task, source):
    sampling = {"do_sample": True, "temperature": 1.0, "max_gen_toks": 1, "until": ["\n"]}
    (task[0].parent / "scoring.py").write_text("def score(doc, results):\n    return {'odd': len(results[0]) % 2}\n")
    metrics = [{"metric": "odd", "aggregation": "mean", "higher_is_better": True}]
    file = with_settings(
        task[0], "sampled", output_type="generate_until", generation_kwargs=sampling, metric_list=metrics
    )
    file.write_text(f"{file.read_text()}process_results: !function scoring.score\n")
    tasks, model = Tasks([str(file)], None), AutoModelForCausalLM.from_pretrained(source)
    (score,) = paired_scores(*(tasks.answers(model, tokenizer()) for _ in range(2)))
    assert 0 < score.float < 1 and score.flipped == 0


def test_a_metric_that_is_no_mean_and_a_group_s_total_are_the_harness_s(task, source, tmp_path):
    file, rows = task
    (tmp_path / "rows.jsonl").write_text("\n".join(json.dumps(row | {"right": n % 2}) for n, row in enumerate(rows)))
    by_mcc = with_settings(file, "by_mcc", metric_list=[{"metric": "mcc"}])
    members = [yaml.safe_load(file.read_text()) | {"task": name} for name in ("one", "two")]
    members[1]["doc_to_text"] = "{{q}} and"
    group = {"group": "both", "task": members, "aggregate_metric_list": [{"metric": "acc", "weight_by_size": True}]}
    (both := tmp_path / "both.yaml").write_text(yaml.safe_dump(group))
    report = qtool.quantize(source, "int8", tmp_path / "out", tasks=[by_mcc, both], **QUICK)
    scores = {(each.task, each.metric): each for each in report.evaluation.tasks}
    assert scores["by_mcc", "mcc"].float == pytest.approx(harness_results(source, by_mcc)["by_mcc"]["mcc,none"])
    assert scores["both", "acc"].float == pytest.approx(harness_results(source, both)["both"]["acc,none"])
    assert scores["both", "acc"].samples == 2 * len(rows)


def test_a_task_computes_few_logits_at_once_with_a_large_vocabulary(task):
    file = with_settings(task[0], "long", doc_to_text="{{q}} " * 6)
    model = build(vocab_size=152_000, hidden_size=64)
    sizes = []
    model.lm_head.register_forward_hook(lambda module, inputs, logits: sizes.append(logits.nbytes))
    Tasks([str(file)], 16).answers(model, tokenizer())
    assert 0 < max(sizes) <= 140e6
