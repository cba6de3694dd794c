import pytest
import torch
from small_models import CPU, weight_bytes
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM

import qtool
from qtool.common.progress import reporting_to
from qtool.inputs import own_text
from qtool.model.streaming.whole import model_for_generating
from qtool.model.structure.skeleton import float_skeleton
from qtool.storage.checkpoint import Checkpoint

JOB = {"device": "cpu", "seq_len": 64, "samples": 4, "no_eval": True}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    (tmp_path / "cache").mkdir()
    monkeypatch.setattr(own_text, "_cache", lambda: tmp_path / "cache")
    monkeypatch.setattr(own_text, "_TEXT_TOKENS", 40)
    monkeypatch.setattr(own_text, "_QUESTION_TOKENS", 8)
    return tmp_path / "cache"


def opened(folder):
    skeleton, checkpoint = float_skeleton(Checkpoint.open(folder), compare_ties=True)
    return skeleton, skeleton.weights_in(checkpoint), folder


def fail(*args, **kwargs):
    raise ValueError("no cache for this kind of layer")


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "gpt2"])
def test_a_model_that_reads_each_block_for_every_token_writes_what_the_whole_one_does(model_type, source_of):
    asked = {"input_ids": torch.tensor([[5, 9, 300]]), "max_new_tokens": 12, "output_logits": True}
    asked |= {"return_dict_in_generate": True}
    expected = AutoModelForCausalLM.from_pretrained(source_of(model_type)).generate(**asked).logits
    with model_for_generating(*opened(source_of(model_type)), CPU, torch.float32) as model:
        torch.testing.assert_close(model.generate(**asked).logits, expected, atol=1e-4, rtol=1e-4)


def test_the_text_is_seeded_has_chats_and_is_kept(source_of, cache, monkeypatch):
    model = opened(source_of())  # making it draws random numbers

    def windows(seed):
        return own_text.Author(*model, "weights", CPU, torch.float32, seed).windows(4, 64)

    state, first = torch.get_rng_state(), windows(0)
    assert first.shape == (4, 64) and torch.equal(torch.get_rng_state(), state)
    assert "[user]" in AutoTokenizer.from_pretrained(source_of()).decode(first.flatten())
    next(cache.glob("*.safetensors")).write_bytes(b"damaged")
    assert torch.equal(windows(0), first) and not torch.equal(windows(1), first)
    monkeypatch.setattr(LlamaForCausalLM, "generate", fail)
    assert torch.equal(windows(0), first)


def test_progress_moves_with_every_token(source_of):
    heard = []
    with reporting_to(lambda stage, done, total: heard.append((done, total))):
        own_text.Author(*opened(source_of()), "weights", CPU, torch.float32, 0).windows(4, 64)
    assert heard == sorted(heard) and len(set(heard)) > 40
    assert 0.9 * heard[-1][1] <= heard[-1][0] <= heard[-1][1]


def test_calibrating_on_it(source_of, tmp_path, cache):
    planned = qtool.quantize(source_of(), "gptq", calib="Self", **JOB | {"device": "meta"})
    assert not any(cache.iterdir())
    report = qtool.quantize(source_of(), "gptq", tmp_path / "own", calib="self", **JOB)
    assert (report.calibration_text.file, report.calibration_text.windows) == ("self", 4)
    assert report.calibration_text.sha256 != planned.calibration_text.sha256
    assert "already holds" in qtool.quantize(source_of(), "gptq", tmp_path / "own", calib="self", **JOB).notes[-1]
    qtool.quantize(source_of(), "gptq", tmp_path / "built-in", **JOB)
    assert weight_bytes(tmp_path / "own") != weight_bytes(tmp_path / "built-in")


def test_a_recipe_adds_it_to_the_given_text_where_the_model_can_write(source_of, tmp_path, cache, monkeypatch):
    (recipe := tmp_path / "r.yaml").write_text("{scheme: {type: int4}, rounding: compensated, own_text: 0.5}")
    assert qtool.quantize(source_of(), output=tmp_path / "a", recipe=recipe, **JOB).calibration_text.windows == 6
    monkeypatch.setattr(LlamaForCausalLM, "generate", fail)
    report = qtool.quantize(source_of(), output=tmp_path / "b", recipe=recipe, seed=1, **JOB)
    assert (report.calibration_text.windows, "no text of its own" in "".join(report.notes)) == (4, True)
    with pytest.raises(qtool.InputError, match=r"cannot generate.*Give --calib a file"):
        qtool.quantize(source_of(), "gptq", tmp_path / "c", calib="self", **JOB)
