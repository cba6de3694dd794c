import gguf
import pytest
import torch
import transformers
from safetensors.torch import load_file
from small_models import QUICK, WIDE, token_ids

import qtool
from qtool.jobs import write
from qtool.methods import head

JOB = QUICK | {"format": "gguf", "samples": 32, "no_eval": True}


@pytest.mark.parametrize(
    ("tied", "name", "own_name"),
    [(True, "model.embed_tokens.weight", "token_embd.weight"), (False, "lm_head.weight", "output.weight")],
)
@torch.no_grad()
def test_the_logits_lose_less_than_with_nearest_rounding(tied, name, own_name, source_of, tmp_path):
    source = source_of(**WIDE, tie_word_embeddings=tied)
    hidden = transformers.AutoModelForCausalLM.from_pretrained(source).model(token_ids(8)).last_hidden_state
    weight, errors, notes = load_file(source / "model.safetensors")[name], {}, {}
    for method in ("int4", "gptq"):
        report = qtool.quantize(source, method, tmp_path / method, **JOB)
        stored = next(t for t in gguf.GGUFReader(tmp_path / method / "model.gguf").tensors if t.name == own_name)
        lost = torch.from_numpy(gguf.dequantize(stored.data, stored.tensor_type)) - weight
        errors[method] = (hidden @ lost.T).square().sum()
        notes[method] = next(entry.note for entry in report.tensors if entry.name == name)
    assert errors["gptq"] < 0.8 * errors["int4"]
    assert notes["int4"] is None and notes["gptq"].startswith("GPTQ")


def test_bands_of_rows_are_rounded_as_the_whole_is(source_of, tmp_path, monkeypatch):
    whole = qtool.quantize(source_of(**WIDE), "gptq", tmp_path / "whole", **JOB)
    monkeypatch.setattr(head, "_BAND_WEIGHTS", 200 * 256)
    qtool.quantize(source_of(**WIDE), "gptq", tmp_path / "bands", **JOB)
    one, other = (qtool.load(tmp_path / name).float()(token_ids()).logits for name in ("whole", "bands"))
    assert whole.ok and (one - other).norm() < 1e-3 * one.norm()


def test_a_run_that_stops_at_the_head_goes_on_to_the_same_bytes(source_of, tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    unbroken = qtool.quantize(source_of(**WIDE), "gptq", tmp_path / "unbroken", **JOB)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(write, "round_head", interrupt)
        qtool.quantize(source_of(**WIDE), "gptq", tmp_path / "out", **JOB)
    resumed = qtool.quantize(source_of(**WIDE), "gptq", tmp_path / "out", **JOB)
    assert "Resumed an interrupted run, after 1 of 2 blocks." in resumed.notes
    assert resumed.files["model.gguf"] == unbroken.files["model.gguf"]
    assert resumed.tensors == unbroken.tensors
