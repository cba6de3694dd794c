"""Each folder that `runs_on` promises to vLLM loads there. `tests/consumers/run` runs this."""

import json
import os
import re
import subprocess
from functools import cache
from pathlib import Path

import pytest
import torch
from as_published import as_published
from safetensors.torch import load_file, save_file
from small_models import build, save
from tiny_configs import tiny_config, tiny_model
from transformers import AutoModelForCausalLM

import qtool
from qtool.outputs.vllm import TESTED_FAMILIES
from qtool.outputs.vllm_models import ARCHITECTURES

METHODS = {
    "int4": "WNA16", "int8": "WNA16", "fp8-channel": "Fp8", "fp8-block": "W8A8Fp8", "fp8-dynamic": "Fp8",
    "fp8-static": "Fp8", "w8a8": "W8A8Int8", "w4a8": "WNA8Int", "nvfp4": "p4", "nvfp4a16": "p4", "mxfp4": "Mxfp4",
    "mxfp8": "Mxfp8",
}  # fmt: skip
"""Each with a part of the name of the class that vLLM must choose for it."""
QUICKLY = {"rounding": "nearest", "samples": 1, "seq_len": 32, "no_eval": True, "format": "compressed-tensors"}


@pytest.fixture(scope="session")
def vllm():
    command = [os.environ["VLLM_PYTHON"], Path(__file__).with_name("vllm_loader.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def load(folder, ranks=1, **flags):
            print(json.dumps([str(folder), ranks, flags]), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield load


def gemma_4_with_experts(model_type):
    config = tiny_config(model_type)
    experts = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 128}
    config.get_text_config().update(experts)
    if model_type == "gemma4":
        config.vision_config = tiny_config("gemma4_vision")
    return AutoModelForCausalLM.from_config(config)


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    @cache
    def make(name):
        if name == "wide":  # every width divides by 128 twice over
            model = build("qwen3", hidden_size=256, head_dim=128, num_key_value_heads=2, intermediate_size=512)
        else:
            model = gemma_4_with_experts(name) if name.startswith("gemma4") else tiny_model(name)
        folder = save(model, tmp_path_factory.mktemp(name), torch.bfloat16)
        return as_published(folder, name, **({"head_dim": 32} if name == "glm4_moe" else {}))

    return make


def loaded(vllm, report, ranks=1):
    assert "vllm" in report.runs_on
    answer = vllm(report.output, ranks)
    assert "error" not in answer, answer["error"]
    assert answer["warnings"] == []
    return answer


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", [*TESTED_FAMILIES, "wide"])
def test_every_scheme_loads(name, method, family, vllm, tmp_path):
    try:
        report = qtool.quantize(family(name), method, tmp_path, **QUICKLY)
    except qtool.InputError as refusal:
        report = refusal
    if isinstance(report, qtool.InputError) or "vllm" not in report.runs_on:
        assert method in ("fp8-block", "w4a8") and name != "wide", report
        pytest.skip("the plan says that vLLM will not load it")
    chosen = set(loaded(vllm, report)["schemes"].values())
    assert chosen and all(METHODS[method] in scheme for scheme in chosen), chosen


@pytest.mark.parametrize(
    ("name", "method"),
    [
        *(
            (name, method)
            for name in ("wide", "qwen3_moe")
            for method in METHODS
            if (name, method) not in (("qwen3_moe", "fp8-block"), ("qwen3_moe", "w4a8"))
        ),
        *((name, "fp8-dynamic") for name in TESTED_FAMILIES if name not in ("deepseek_v3", "lfm2")),
    ],
)
def test_the_cache_gets_its_scales(name, method, family, vllm, tmp_path):
    report = qtool.quantize(family(name), method, tmp_path, kv_cache="fp8", **QUICKLY)
    stored = [
        float(t)
        for key, t in load_file(tmp_path / "model.safetensors").items()
        if key.endswith((".k_scale", ".v_scale"))
    ]
    assert stored and sorted(loaded(vllm, report)["cache_scales"]) == sorted(stored)


@pytest.mark.parametrize("context", [3000, 32768])
@pytest.mark.parametrize(
    ("name", "kv_cache"),
    [
        ("llama", None),
        ("llama", "fp8"),
        ("deepseek_v3", None),
        ("mistral", None),
        ("gemma2", None),
        ("qwen3_5", None),
    ],
)
def test_the_planned_kv_cache_is_what_vllm_needs_to_start(name, kv_cache, context, family, vllm, tmp_path):
    report = qtool.quantize(family(name), "int4", tmp_path, kv_cache=kv_cache, context=context, **QUICKLY)
    advised = re.findall(r"--([\w-]+) (\d+)", report.runs_on["vllm"].command)
    flags = {flag.replace("-", "_"): int(value) for flag, value in advised}
    # A page of 16 tokens is vLLM's default on a GPU.
    needed = vllm(tmp_path, block_size=16, hf_overrides={"max_position_embeddings": context}, **flags)["cache_bytes"]
    assert 1 <= report.fit.cache_bytes / needed <= 1.02


@pytest.mark.parametrize(
    ("name", "method"), [("llama", "int4"), ("qwen3_moe", "int4"), ("wide", "fp8-block"), ("llama", "nvfp4")]
)
def test_two_ranks_load_their_halves(name, method, family, vllm, tmp_path):
    loaded(vllm, qtool.quantize(family(name), method, tmp_path, tensor_parallel=2, **QUICKLY), ranks=2)


def test_a_quantized_head_loads(source_of, vllm, tmp_path):
    (tmp_path / "recipe.yaml").write_text("scheme: {type: int4}\nlayers: [linear, head]")
    source = source_of("qwen3", torch.bfloat16, tie_word_embeddings=False)
    report = qtool.quantize(source, recipe=tmp_path / "recipe.yaml", output=tmp_path / "out", **QUICKLY)
    assert "lm_head" in loaded(vllm, report)["schemes"]


@pytest.mark.parametrize(
    ("name", "skipped"), [("lfm2", "w1"), ("deepseek_v3", "q_a_proj"), ("qwen3_5", "in_proj_z"), ("llama", "k_proj")]
)
def test_a_joined_set_is_skipped_whole(name, skipped, family, vllm, tmp_path):
    loaded(vllm, qtool.quantize(family(name), "int4", tmp_path, skip=[skipped], **QUICKLY))


def test_what_the_plan_says_will_not_load_does_not(family, vllm, tmp_path):
    report = qtool.quantize(family("llama"), "fp8", tmp_path / "groups", **QUICKLY)
    assert "vllm" not in report.runs_on and "error" in vllm(report.output)
    report = qtool.quantize(family("llama"), "int4", tmp_path / "whole", **QUICKLY)
    assert report.runs_on["vllm"].max_tensor_parallel == 1 and "error" in vllm(report.output, 2)


def test_a_missing_tensor_is_noticed(family, vllm, tmp_path):
    qtool.quantize(family("llama"), "w8a8", tmp_path, **QUICKLY)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["model.layers.0.mlp.down_proj.weight_scale"]
    save_file(tensors, tmp_path / "model.safetensors")
    assert "down_proj.weight_scale" in vllm(tmp_path)["error"]


@pytest.mark.parametrize("skip", [[], ["o_proj"]])
def test_the_gptq_layout_loads(skip, family, vllm, tmp_path):
    """In 4 bits, which is all that vLLM takes of it on a CPU."""
    qtool.quantize(family("wide"), "int4", tmp_path, skip=skip, **QUICKLY | {"format": "gptq"})
    answer = vllm(tmp_path)
    assert "error" not in answer, answer["error"]
    scales = [t for key, t in load_file(tmp_path / "model.safetensors").items() if key.endswith(".scales")]
    assert scales and all(torch.equal(t.bfloat16().half(), t) for t in scales)  # vLLM casts them


@pytest.mark.parametrize("method", ["int4", "fp8-dynamic"])
@pytest.mark.parametrize("name", ["granitemoe", "gemma4_text", "gemma4"])
def test_the_default_layout_of_a_mixture_loads_with_its_experts_packed(name, method, family, vllm, tmp_path):
    report = qtool.quantize(family(name), method, tmp_path, no_eval=True)
    assert any("MoE" in scheme and "Unquantized" not in scheme for scheme in loaded(vllm, report)["schemes"].values())


@pytest.mark.parametrize(
    "scheme", ["granularity: channel, inputs: fp8-static", "granularity: tensor, inputs: fp8-token"]
)
def test_the_pairs_of_fp8_experts_that_the_plan_refuses_do_not_load(scheme, family, vllm, tmp_path, monkeypatch):
    monkeypatch.setattr("qtool.outputs.vllm._layer_objection", lambda *given: None)
    (tmp_path / "recipe.yaml").write_text(f"scheme: {{type: fp8, {scheme}}}")
    qtool.quantize(family("qwen3_moe"), recipe=tmp_path / "recipe.yaml", output=tmp_path / "out", **QUICKLY)
    assert "error" in vllm(tmp_path / "out")


def test_integers_of_several_schemes_load_together(family, vllm, tmp_path):
    rules = {"o_proj": "int4, granularity: channel", "down_proj": "int8, symmetric: true, group_size: 32"}
    listed = ", ".join(f"{{match: {name}, scheme: {{type: {scheme}}}}}" for name, scheme in rules.items())
    (tmp_path / "recipe.yaml").write_text(f"scheme: {{type: int4, group_size: 64}}\nrules: [{listed}]")
    report = qtool.quantize(family("llama"), recipe=tmp_path / "recipe.yaml", output=tmp_path / "out", **QUICKLY)
    assert report.runs_on["vllm"].claims[0].basis == "tested" and loaded(vllm, report)["schemes"]


@pytest.mark.parametrize("name", ["llama", "mistral", "granite", "qwen3", "qwen3_moe", "deepseek_v3", "gemma4_text"])
def test_a_budget_s_packed_embedding_loads(name, vllm, tmp_path):
    config = tiny_config(name)
    config.update(
        {"vocab_size": 16384, "vocab_size_per_layer_input": 16384, "tie_word_embeddings": name == "gemma4_text"}
    )
    if name == "gemma4_text":
        config.hidden_size_per_layer_input = 512
    source = save(AutoModelForCausalLM.from_config(config), tmp_path / "source", torch.bfloat16)
    as_published(source, name)
    flags = {"max_size": int(0.4 * (source / "model.safetensors").stat().st_size), **QUICKLY}
    report = qtool.quantize(source, "int4", tmp_path / "out", **flags)
    assert any(entry.quantized for entry in report.tensors if "embed_tokens" in entry.name)
    loaded(vllm, report)


@pytest.mark.parametrize("method", ["int4", "int8", "fp8-static", "nvfp4a16", "fp8-dynamic", "w8a8"])
def test_bloom_is_said_to_load_exactly_where_it_does(method, family, vllm, tmp_path):
    report = qtool.quantize(family("bloom"), method, tmp_path / "out", **QUICKLY)
    assert ("vllm" in report.runs_on) == ("error" not in vllm(report.output))


def test_the_classes_that_qtool_lists_are_in_vllm_s_registry():
    (registry,) = Path(os.environ["VLLM_PYTHON"]).parents[1].glob("lib/*/site-packages/vllm/*/models/registry.py")
    supported = registry.read_text().partition("_PREVIOUSLY_SUPPORTED_MODELS")[0]
    assert {name for name in ARCHITECTURES if f'"{name}"' not in supported} == set()


@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize("name", ["gemma2", "cohere", "llama", "qwen3_next"])
def test_a_head_is_said_to_load_exactly_where_it_does(name, is_tied, vllm, tmp_path):
    config = tiny_config(name)
    config.tie_word_embeddings = is_tied
    source = as_published(save(AutoModelForCausalLM.from_config(config), tmp_path / "source", torch.bfloat16), name)
    report = qtool.quantize(source, "int4", tmp_path / "out", **QUICKLY)
    answer = vllm(report.output)
    is_ignored = name == "cohere" and not is_tied  # vLLM skips that lm_head, and runs another model
    assert ("vllm" in report.runs_on) == ("error" not in answer and not is_ignored), answer
