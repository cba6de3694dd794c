"""Folders that stay packed: in transformers after `import qtool.packed`, and embeddings under a budget."""

import json
import re
import subprocess
import sys

import peft
import pytest
import torch
from compressed_tensors.compressors import unpack_from_int32
from folders import edit_json, failures
from laptop_models import family_model
from safetensors.torch import load_file
from small_models import QUICK, build, save, token_ids
from transformers import AutoModelForCausalLM

import qtool

MEASURE = """
import json, sys, torch
with torch.no_grad():
    logits = model(torch.tensor(json.loads(sys.argv[1]))).logits
held = {tensor.data_ptr(): tensor.nbytes for tensor in (*model.parameters(), *model.buffers())}
generated = model.generate(torch.tensor([[5]]), max_new_tokens=3).shape[1]
print(json.dumps([sum(held.values()), logits.float().tolist(), generated]))
"""


@pytest.mark.parametrize(
    "flags", [{"method": "int4"}, pytest.param({"method": "int4", "bits": 5, "samples": 2}, marks=pytest.mark.slow)]
)
@torch.no_grad()
def test_opened_as_the_card_says_it_gives_stock_logits_in_the_memory_of_its_file(flags, source_of, tmp_path):
    report = qtool.quantize(source_of(dtype=torch.bfloat16), output=tmp_path, seq_len=32, no_eval=True, **flags)
    code = re.search(r"```python\n(.*?)```", (tmp_path / "README.md").read_text(), re.DOTALL)[1]
    program = [sys.executable, "-c", code + MEASURE, json.dumps(token_ids(1, 8).tolist())]
    said = subprocess.run(program, cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True).stdout
    held, logits, generated = json.loads(said.splitlines()[-1])
    expected = AutoModelForCausalLM.from_pretrained(tmp_path)(token_ids(1, 8)).logits.float()
    assert held < 1.2 * report.output_bytes and generated == 4
    assert (torch.tensor(logits) - expected).norm() < 0.02 * expected.norm()


def test_a_budget_packs_an_embedding_that_would_take_much_of_it(tmp_path):
    model = build(vocab_size=8192, tie_word_embeddings=False)
    source = save(model, tmp_path / "source", torch.bfloat16)
    report = qtool.quantize(source, "int4", tmp_path / "out", max_size="2MB", samples=2, **QUICK)
    assert (report.format, list(report.runs_on), report.output_bytes <= 2e6) == (
        "compressed-tensors",
        ["vllm", "qtool"],
        True,
    )
    assert failures(qtool.verify(tmp_path / "out", device="cpu")) == {}
    stored, groups = (
        load_file(tmp_path / "out/model.safetensors"),
        json.loads((tmp_path / "out/config.json").read_text()),
    )
    (scheme,) = (
        each["weights"]
        for each in groups["quantization_config"]["config_groups"].values()
        if each["targets"] == ["Embedding"]
    )
    codes = unpack_from_int32(stored["model.embed_tokens.weight_packed"], scheme["num_bits"], torch.Size([8192, 128]))
    scales = stored["model.embed_tokens.weight_scale"].float()
    theirs = codes * scales.repeat_interleave(128 // scales.shape[1], 1)
    assert scheme["symmetric"] and torch.equal(qtool.load(tmp_path / "out").model.embed_tokens.packed.decode(), theirs)
    with pytest.raises(Exception, match="packed embedding"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert "transformers" in qtool.quantize(source, "int4", tmp_path / "roomy", max_size="7MB", device="meta").runs_on


def test_gemma_4_s_per_layer_table_is_packed_and_its_tied_one_is_not(tmp_path):
    source = save(family_model("gemma4", hidden_size_per_layer_input=256), tmp_path / "source", torch.bfloat16)
    report = qtool.quantize(source, "int4", tmp_path / "out", max_size="1.5MB", samples=2, **QUICK)
    tables = {entry.name: entry.quantized for entry in report.tensors if "embed_tokens" in entry.name}
    assert tables == {"model.embed_tokens.weight": False, "model.embed_tokens_per_layer.weight": True}
    assert report.format == "compressed-tensors" and report.evaluation.kl < 0.1


def run_packed(code, *arguments):
    """Runs code after `import qtool.packed`, which changes transformers for a whole process."""
    start = "import sys, torch, transformers, qtool.packed\n"
    start += "model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])\n"
    subprocess.run([sys.executable, "-c", start + code, *map(str, arguments)], check=True)


@torch.no_grad()
def test_of_two_patterns_that_match_a_layer_the_one_that_compressed_tensors_takes_is_used(source, tmp_path):
    (tmp_path / "recipe.yaml").write_text("scheme: {type: int8}\nrules: [{match: down_proj, scheme: {type: int4}}]")
    qtool.quantize(source, recipe=tmp_path / "recipe.yaml", output=tmp_path / "out", no_eval=True)
    (tmp_path / "out/qtool-report.json").unlink()

    def overlap(config):
        groups = {each["weights"]["num_bits"]: each for each in config["quantization_config"]["config_groups"].values()}
        broad = groups[8] | {"targets": ["re:model.*_proj$"]}
        narrow = groups[4] | {"targets": ["re:.*down_proj$"]}
        config["quantization_config"]["config_groups"] = {"group_0": broad, "group_1": narrow}

    edit_json(tmp_path / "out/config.json", overlap)
    expected = AutoModelForCausalLM.from_pretrained(tmp_path / "out")(token_ids()).logits
    assert (expected - build()(token_ids()).logits).norm() < 0.1 * expected.norm()
    torch.save(token_ids(), file := tmp_path / "tensor.pt")
    run_packed("torch.save(model(torch.load(sys.argv[2])).logits, sys.argv[2])", tmp_path / "out", file)
    torch.testing.assert_close(torch.load(file), expected, atol=1e-3, rtol=1e-3)


TRAIN = """
import peft
ids = torch.load(sys.argv[2])
tuned = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=16, target_modules=["q_proj", "down_proj"]))
optimizer = torch.optim.Adam([each for each in tuned.parameters() if each.requires_grad], 0.02)
for _ in range(3):
    tuned(ids, labels=ids).loss.backward()
    optimizer.step()
tuned.save_pretrained(sys.argv[3])
torch.save(tuned(ids).logits, sys.argv[2])
"""


@torch.no_grad()
def test_a_lora_trains_on_a_packed_model_and_gives_the_merged_logits(result, tmp_path):
    torch.save(token_ids(), file := tmp_path / "tensor.pt")
    run_packed(TRAIN, result, file, tmp_path / "lora")
    stock = AutoModelForCausalLM.from_pretrained(result)
    before = stock(token_ids()).logits
    expected = peft.PeftModel.from_pretrained(stock, tmp_path / "lora").merge_and_unload()(token_ids()).logits
    assert (expected - before).norm() > 0.05 * before.norm()
    torch.testing.assert_close(torch.load(file), expected, atol=1e-3, rtol=1e-3)
