"""Folders that stay packed: in transformers after `import qtool.packed`, and embeddings under a budget."""

import json
import re
import subprocess
import sys

import pytest
import torch
from compressed_tensors.compressors import unpack_from_int32
from folders import failures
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
