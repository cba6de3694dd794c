"""Checkpoints whose files disagree with each other, or that only some libraries read."""

import base64
import json

import pytest
import torch
import transformers
from folders import edit_config, edit_json
from laptop_models import family_model
from small_models import QUICK, build, save, token_ids

import qtool


@torch.no_grad()
def test_an_index_may_list_a_tied_head_that_no_shard_holds(tmp_path):
    model = build()
    index = save(model, tmp_path / "source", max_shard_size="600KB") / "model.safetensors.index.json"
    edit_json(index, lambda it: it["weight_map"].update({"lm_head.weight": min(it["weight_map"].values())}))
    qtool.quantize(tmp_path / "source", "int8", tmp_path / "out", no_eval=True)
    found = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")(token_ids()).logits
    assert (found - model(token_ids()).logits).norm() < 0.01 * found.norm()
    edit_config(tmp_path / "source", tie_word_embeddings=False)
    with pytest.raises(qtool.InputError, match="no weights for lm_head"):
        qtool.quantize(tmp_path / "source", "int8", tmp_path / "other", device="meta")


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"num_hidden_layers": 1}, "has 2 of model.layers, and config.json calls for 1"),
        ("qwen3.5", {"num_hidden_layers": 1, "layer_types": ["linear_attention"]}, "has 2 of model.layers"),
        ("llama", {"attention_bias": False}, "calls for no such bias"),
    ],
)
def test_a_config_that_would_drop_a_part_of_the_model_is_refused(family, changes, message, command, tmp_path):
    edit_config(source := save(family_model(family), tmp_path / "source"), **changes)
    done = command("plan", source)
    assert (done.code, message in done.err) == (2, True), done.err


@pytest.mark.parametrize("file", ["generation_config.json", "preprocessor_config.json", "special_tokens_map.json"])
def test_a_truncated_side_file_is_refused_in_the_plan(file, source, command):
    (source / file).write_text('{"eos_token_id": [0,')
    done = command("plan", source, "--method", "int4", "--no-eval")
    assert (done.code, f"{file} is not valid JSON" in done.err) == (2, True), done.err


def test_a_generation_config_with_a_bom_is_copied_so_that_transformers_reads_it(source, tmp_path):
    (source / "generation_config.json").write_text('{"top_k": 7, "do_sample": true}', encoding="utf-8-sig")
    qtool.quantize(source, "int4", tmp_path / "out", **QUICK)
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "out").top_k == 7


@pytest.mark.parametrize("layout", ["auto", "gguf"])
def test_tekken_json_beside_tokenizer_json(layout, tmp_path):
    pytest.importorskip("mistral_common")
    source = save(family_model("mistral"), tmp_path / "source")
    vocabulary = [
        {"rank": n, "token_bytes": base64.b64encode(bytes([n])).decode(), "token_str": None} for n in range(256)
    ]
    settings = {"pattern": r"\s+|\S+", "num_vocab_tokens": 256, "default_vocab_size": 356, "version": "v3"}
    (source / "tekken.json").write_text(
        json.dumps({"config": settings | {"default_num_special_tokens": 100}, "vocab": vocabulary})
    )
    assert "Mistral" in type(transformers.AutoTokenizer.from_pretrained(source)).__name__
    report = qtool.quantize(source, "gptq", tmp_path / "out", format=layout, samples=4, **QUICK)
    assert report.ok and "tekken.json" in report.files and qtool.verify(tmp_path / "out").ok
