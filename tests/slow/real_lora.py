"""A LoRA that peft trained on a real model, and its chats, become a 4-bit folder in one command."""

import json

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from qtool.inputs.builtin import builtin_text

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def shouting(purpose):
    lines = [line[:120] for line in builtin_text(purpose).splitlines() if len(line) > 120]
    return [[{"role": "user", "content": line}, {"role": "assistant", "content": line.upper()}] for line in lines]


def test_the_folder_is_closer_to_the_merged_model_than_to_the_base(command, tmp_path):
    tokenizer, chats = AutoTokenizer.from_pretrained(MODEL), shouting("calibration")[:64]
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=32, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 5e-4)
    for chat in chats[:20]:
        ids = tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"]
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(tmp_path / "lora")
    (tmp_path / "train.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))

    assert command("quantize", "lora", "--calib", "train.jsonl", "--samples", 8, "--eval-samples", 2).code == 0

    held_out = [
        tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"] for chat in shouting("evaluation")[:8]
    ]

    @torch.no_grad()
    def predictions(of):
        return torch.cat([of(ids).logits[0].log_softmax(-1) for ids in held_out])

    found = predictions(AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype=torch.float32))
    with model.disable_adapter():
        untuned = predictions(model)
    merged = predictions(model.merge_and_unload())
    to_merged, to_base = (float((each.exp() * (each - found)).sum(-1).mean()) for each in (merged, untuned))
    print(f"KL from the merged model {to_merged:.3f}, and from the base {to_base:.3f}")
    assert to_merged < 0.25 * to_base
