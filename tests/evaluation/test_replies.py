import json
from types import SimpleNamespace

import pytest
import torch
from small_models import QUICK, tokenizer
from transformers import AutoModelForCausalLM

import qtool
from qtool.evaluation import replies
from qtool.evaluation.replies import Generated, side_by_side
from qtool.planning.plan import plan_job
from qtool.schema.options import QuantizeOptions

PROMPTS = ["Why?", "Tell me, at some length, about the caf\u00e9."]


def stock_reply(folder, prompt):
    ids = tokenizer().apply_chat_template([{"role": "user", "content": prompt}], return_tensors="pt").input_ids
    whole = AutoModelForCausalLM.from_pretrained(folder).generate(ids, max_new_tokens=12, do_sample=False)
    return tokenizer().decode(whole[0, ids.shape[1] :], skip_special_tokens=True).strip()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\n".join(PROMPTS)),
        ("A.TXT", "\ufeff" + "\r\n\r\n".join(PROMPTS) + " \r\n"),
        ("a.jsonl", "\n".join(json.dumps({"Prompt": prompt}) for prompt in PROMPTS)),
    ],
)
def test_the_replies_are_those_of_stock_transformers(name, content, source_of, tmp_path, monkeypatch):
    monkeypatch.setattr(replies, "REPLY_TOKENS", 12)
    if name == "a.jsonl":  # as for a large model: from the packed weights, and from one float block at a time
        monkeypatch.setattr("qtool.evaluation.suite.scoring_bytes", lambda sizes: 0)
        monkeypatch.setattr("qtool.evaluation.evaluator.whole_model", lambda *args: pytest.fail("held it as floats"))
    source = source_of(tie_word_embeddings=False, initializer_range=0.2)
    (tmp_path / name).write_bytes(content.encode())
    found = qtool.quantize(source, "int4", tmp_path / "out", prompts=tmp_path / name, **QUICK).evaluation.replies
    expected = [(prompt, stock_reply(source, prompt), stock_reply(tmp_path / "out", prompt)) for prompt in PROMPTS]
    assert [(reply.prompt, reply.float, reply.quantized) for reply in found] == expected
    assert any(reply.float != reply.quantized for reply in found)


def test_verify_and_compare_give_replies_too(result, command, tmp_path):
    reported = json.loads((result / "qtool-report.json").read_text())["evaluation"]["replies"]
    assert len(reported) == 4 and command("verify", result, "--json").json["evaluation"]["replies"] == reported
    (tmp_path / "p.txt").write_text("Why?")
    (ranked,) = command("compare", result, "--prompts", "p.txt", "--seq-len", 32, "--json").json["folders"]
    assert ([reply["prompt"] for reply in ranked["replies"]], ranked["grade"]) == (["Why?"], "lossless")


GOOD = Generated(list(range(10)), "Paris.", 64, stopped=True)
LONG = Generated(list(range(64)), "And so on", 64, stopped=False)
LOOP = Generated([9, 8, 7, 6] + [1, 2, 3] * 20, "``` ``` ```", 64, stopped=False)


@pytest.mark.parametrize(
    ("expected", "found", "faults"),
    [
        (GOOD, GOOD, []),
        (GOOD, LOOP, ["loop", "no stop"]),
        (GOOD, LONG, ["no stop"]),
        (GOOD, Generated([0], "", 64, stopped=True), ["empty"]),
        (LOOP, LOOP, []),
        (Generated(list(range(60)), "Just in time.", 64, stopped=True), LONG, []),
    ],
)
def test_only_faults_that_the_float_model_lacks_are_counted(expected, found, faults):
    assert side_by_side("", expected, found).faults == faults


def test_a_model_too_large_to_hold_gets_no_replies_unless_asked_and_says_so(source_of, tmp_path, monkeypatch):
    monkeypatch.setattr("qtool.evaluation.suite.scoring_bytes", lambda sizes: 1000)
    with monkeypatch.context() as patch:
        patch.setattr("qtool.evaluation.evaluator.whole_model", lambda *args: pytest.fail("held a whole model"))
        report = qtool.quantize(source_of(), "int4", tmp_path / "out", **QUICK)
    assert (report.evaluation.replies, "--prompts" in report.evaluation.replies_left_out) == ([], True)
    assert report.evaluation.replies_left_out in report.notes
    (tmp_path / "p.txt").write_text("Why?")
    assert qtool.quantize(source_of(), "int4", tmp_path / "out", prompts=tmp_path / "p.txt", **QUICK).evaluation.replies


def test_on_a_cpu_a_large_model_that_would_fit_packed_is_not_asked_either(source_of, tmp_path, monkeypatch):
    monkeypatch.setattr("qtool.evaluation.suite.scoring_bytes", lambda sizes: 10**10)
    monkeypatch.setattr("qtool.evaluation.suite.machine_bytes", lambda: 10**11)

    def plan_with_floats_of(nbytes):
        monkeypatch.setattr("qtool.evaluation.suite.whole_bytes", lambda skeleton, dtype: nbytes)
        monkeypatch.setattr("qtool.evaluation.checks.replies.whole_bytes", lambda skeleton, dtype: nbytes // 4)
        return plan_job(source_of(), QuantizeOptions(method="int4", output=tmp_path / "out", **QUICK)).data.suite

    assert plan_with_floats_of(10**9).generates
    large = plan_with_floats_of(12 * 10**9)
    assert not large.generates
    assert "replies slowly" in large.checks["replies"].left_out


def test_the_plan_counts_the_model_that_replies_need_only_if_they_are_asked_for(source_of, tmp_path, monkeypatch):
    monkeypatch.setattr("qtool.evaluation.suite.whole_bytes", lambda skeleton, dtype: 38 * 10**8)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=10**10))
    (prompts := tmp_path / "p.txt").write_text("Why?")
    asked, unasked = (
        qtool.quantize(source_of(), "int4", tmp_path / "out", device="meta", prompts=each) for each in (prompts, None)
    )
    assert asked.expected_peak_memory_bytes > 19 * 10**8 > unasked.expected_peak_memory_bytes


@pytest.mark.parametrize(("content", "message"), [(" \n", "holds 0 prompts"), ("word " * 200, "Shorten it")])
def test_bad_prompts_are_refused_in_the_plan(content, message, source_of, tmp_path):
    (tmp_path / "p.txt").write_text(content)
    with pytest.raises(qtool.InputError, match=message):
        qtool.quantize(source_of(), output=tmp_path / "out", prompts=tmp_path / "p.txt", device="meta")


def test_a_model_that_has_room_only_in_bf16_is_held_so_and_replies_briefly(source_of, tmp_path, monkeypatch):
    source = source_of(dtype=torch.bfloat16, tie_word_embeddings=False, initializer_range=0.2)
    monkeypatch.setattr(replies, "REPLY_TOKENS", 24)
    room = 1.5 * (source / "model.safetensors").stat().st_size
    monkeypatch.setattr("qtool.evaluation.suite.scoring_bytes", lambda sizes: room)
    monkeypatch.setattr("qtool.evaluation.evaluator.model_for_generating", lambda *args: pytest.fail("streamed it"))
    found = qtool.quantize(source, "int8", tmp_path / "out", **QUICK).evaluation.replies
    longest = max(found, key=lambda reply: len(tokenizer()(reply.prompt).input_ids))  # it has no padding
    assert longest.float == stock_reply(source, longest.prompt)
