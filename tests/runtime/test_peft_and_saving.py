"""Packed models in the hands of peft and of `save_pretrained`."""

import json

import peft
import pytest
import torch
from small_models import build, snapshot, token_ids
from transformers import AutoModelForCausalLM

import qtool


@pytest.mark.parametrize("opened", ["load", "load's decoder", "quantize_module"])
def test_save_pretrained_raises_before_it_writes(opened, result, tmp_path):
    model = qtool.quantize_module(build()) if opened == "quantize_module" else qtool.load(result)
    model = model.model if "decoder" in opened else model
    before = snapshot(tmp_path)
    for folder in (tmp_path / "new", result):
        with pytest.raises(qtool.InputError, match="save_pretrained cannot write"):
            model.save_pretrained(folder)
    assert snapshot(tmp_path) == before


def test_a_lora_trains_on_packed_layers_and_merges(result, tmp_path):
    model = qtool.load(result)
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=16, target_modules="all-linear"))
    optimizer = torch.optim.Adam([each for each in tuned.parameters() if each.requires_grad], 0.01)
    losses = []
    for _ in range(5):
        losses.append(tuned(token_ids(), labels=token_ids()).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < 0.9 * losses[0]
    tuned.save_pretrained(tmp_path / "lora")
    assert len(json.loads((tmp_path / "lora/adapter_config.json").read_text())["target_modules"]) >= 7
    stock = AutoModelForCausalLM.from_pretrained(result)
    with torch.no_grad():
        stock(token_ids())  # which unpacks it
        expected = peft.PeftModel.from_pretrained(stock, tmp_path / "lora").merge_and_unload()(token_ids()).logits
        torch.testing.assert_close(tuned(token_ids()).logits, expected, atol=1e-3, rtol=1e-3)
        torch.testing.assert_close(tuned.merge_and_unload()(token_ids()).logits, expected, atol=1e-3, rtol=1e-3)
