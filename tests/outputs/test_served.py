"""Schemes with quantized inputs and caches. compressed-tensors, and transformers through it, are the oracles."""

import json

import pytest
import torch
from compressed_tensors.quantization import fake_quantize, preset_name_to_scheme
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp
from folders import failures
from safetensors.torch import load_file, save_file
from small_models import QUICK, build, save, token_ids
from tiny_configs import tiny_model
from transformers import AutoModelForCausalLM

import qtool
from qtool.methods.statistics.accumulator import HessianAccumulator
from qtool.numeric.catalog import INPUT_FORMATS
from qtool.outputs.written import Written
from qtool.schema.recipe import shipped_recipe

METHODS = ["fp8-dynamic", "fp8-static", "w8a8", "w4a8", "nvfp4", "nvfp4a16", "mxfp4", "mxfp8", "fp8-block"]
PRESETS = {"int8-token": "W8A8", "fp8-token": "FP8_DYNAMIC", "fp8-group": "FP8_BLOCK", "fp8-static": "FP8"}
FLAGS = {"samples": 4, "max_kl": 99} | QUICK


def distance(found, expected):
    return float((found.float() - expected.float()).norm() / expected.float().norm())


def stock_in_fp32(folder):
    """It unpacks NVFP4 and MX only in bfloat16."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    model(token_ids())
    return torch.nn.Module.float(model)


@pytest.mark.parametrize("name", INPUT_FORMATS)
@pytest.mark.parametrize("seed", range(3))
def test_inputs_are_rounded_as_compressed_tensors_rounds_them(name, seed):
    torch.manual_seed(seed)
    inputs, format = torch.randn(2, 9, 256) * torch.randn(256).exp() * 10.0 ** (seed - 1), INPUT_FORMATS[name]
    arguments = preset_name_to_scheme(PRESETS.get(name, name), []).input_activations
    stored = format.scale_for(0.8 * float(inputs.abs().max()), torch.float32)
    overall = torch.tensor([stored]) if name == "nvfp4" else None
    scale = torch.tensor([stored])
    if arguments.dynamic:
        scale, _ = compute_dynamic_scales_and_zp(inputs, arguments, torch.nn.Module(), overall)
    expected = fake_quantize(inputs, scale, None, arguments, global_scale=overall)
    assert distance(expected, inputs) > 0.005
    assert torch.isclose(format.round(inputs, stored), expected, rtol=1e-5, atol=0).float().mean() > 0.999


@pytest.mark.parametrize("kv_cache", [pytest.param(None, marks=pytest.mark.slow), "fp8"])
@pytest.mark.parametrize("method", METHODS)
@torch.no_grad()
@pytest.mark.mostly_slow
def test_transformers_computes_what_qtool_evaluated(method, kv_cache, source_of, tmp_path):
    source = source_of("qwen3", torch.bfloat16, head_dim=128)
    report = qtool.quantize(source, method, tmp_path, kv_cache=kv_cache, **FLAGS)
    assert report.format == "compressed-tensors"
    assert set(report.runs_on) == {"vllm", "transformers", "qtool"}
    assert {check.status for check in qtool.verify(tmp_path).checks} == {"passed"}
    stock, written = stock_in_fp32(tmp_path), Written.open(tmp_path)
    for name in written.packed:
        assert distance(written.weights(name), stock.get_parameter(name)) < 0.004  # bfloat16's own rounding
        stock.get_parameter(name).copy_(written.weights(name))
    exact = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)(token_ids()).logits
    expected = stock(token_ids()).logits
    assert distance(qtool.load(tmp_path).float()(token_ids()).logits, expected) < 0.2 * distance(expected, exact)


@pytest.mark.parametrize(
    ("method", "part"), [("fp8-static", "input_scale"), ("nvfp4", "input_global_scale"), ("fp8-dynamic", "v_scale")]
)
@pytest.mark.mostly_slow
def test_the_evaluation_uses_the_stored_scales(method, part, source_of, tmp_path):
    report = qtool.quantize(source_of(), method, tmp_path, kv_cache="fp8", **FLAGS)
    tensors = load_file(tmp_path / "model.safetensors")
    factor = 1e3 if "global" in part else 1e-3
    save_file(
        {name: t * factor if name.endswith(part) else t for name, t in tensors.items()}, tmp_path / "model.safetensors"
    )
    (tmp_path / "qtool-report.json").unlink()
    assert qtool.verify(tmp_path, against=source_of(), **QUICK).evaluation.kl > 2 * report.evaluation.kl
    save_file({name: t for name, t in tensors.items() if not name.endswith(part)}, tmp_path / "model.safetensors")
    assert part in failures(qtool.verify(tmp_path, against=source_of(), **QUICK))["structure"]


@pytest.mark.parametrize(
    ("method", "rounding", "part"),
    [
        ("nvfp4a16", "nearest", "weight_global_scale"),
        ("nvfp4", None, "weight_global_scale"),
        ("fp8-static", None, "weight_scale"),
    ],
)
@pytest.mark.mostly_slow
def test_layers_that_vllm_joins_share_their_scale(method, rounding, part, source_of, tmp_path):
    qtool.quantize(source_of(), method, tmp_path, rounding=rounding, samples=4, seq_len=32, no_eval=True)
    tensors = load_file(tmp_path / "model.safetensors")
    scales = {name.split(".")[-2]: float(t) for name, t in tensors.items() if ".1." in name and name.endswith(part)}
    assert scales["q_proj"] == scales["k_proj"] == scales["v_proj"] != scales["gate_proj"] == scales["up_proj"]


@pytest.mark.parametrize("method", ["w8a8", "w4a8", "nvfp4a16", "mxfp4", "fp8-dynamic", "mxfp8"])
def test_schemes_that_need_no_data_run_without(method, source_of, tmp_path):
    report = qtool.quantize(source_of(), method, tmp_path, rounding="nearest", no_eval=True)
    assert report.calibration_text is None


@pytest.mark.parametrize("method", ["w8a8", "nvfp4"])
@pytest.mark.slow
def test_smoothing_tames_an_outlying_channel(method, tmp_path):
    model = build("qwen3")
    for layer in model.model.layers:
        layer.post_attention_layernorm.weight.data[5::16] *= 40
        for linear in (layer.mlp.gate_proj, layer.mlp.up_proj):
            linear.weight.data[:, 5::16] /= 40
    source = save(model, tmp_path / "source")
    (tmp_path / "plain.yaml").write_text(shipped_recipe(method).read_text().replace("[smoothing]", "[]"))
    plain = qtool.quantize(source, recipe=tmp_path / "plain.yaml", output=tmp_path / "plain", **FLAGS)
    assert qtool.quantize(source, method, tmp_path / "smooth", **FLAGS).evaluation.kl < 0.5 * plain.evaluation.kl


@pytest.mark.parametrize(
    ("typed", "method"),
    [
        ("W4A16", "awq"),
        ("FP8_DYNAMIC", "fp8-dynamic"),
        ("fp8_Block", "fp8-block"),
        ("W8A8", "w8a8"),
        ("NVFP4", "nvfp4"),
    ],
)
@pytest.mark.mostly_slow
def test_llm_compressor_s_names_are_methods(typed, method, source_of, command):
    assert command("plan", source_of(), "--method", typed, "--json").json["method"] == method


def test_tensor_parallelism_chooses_groups_that_split(source_of, command):
    def plan(*flags):
        return command("plan", source_of(), "--method", "int4", "--json", *flags).json

    assert plan()["runs_on"]["vllm"]["max_tensor_parallel"] == 1
    split = plan("--tensor-parallel", 4)
    assert {entry["scheme"] for entry in split["tensors"]} == {None, "int4, groups of 32"}
    assert split["runs_on"]["vllm"]["command"] == "vllm serve out --tensor-parallel-size 4"
    assert "--group-size may be 64, 32" in plan("--tensor-parallel", 2, "--group-size", 128)["error"]
    assert "4 attention heads" in plan("--tensor-parallel", 3)["error"]
    assert "is for vLLM" in plan("--tensor-parallel", 2, "--format", "qtool")["error"]


@pytest.mark.parametrize(
    ("model_type", "flags", "message"),
    [
        ("gpt2", ["--method", "w8a8"], "Conv1D"),
        ("llama", ["--method", "nvfp4", "--group-size", 64], "groups of 16"),
        ("llama", ["--method", "w8a8", "--format", "qtool"], "cannot hold"),
        ("llama", ["--method", "w4a8", "--bits", 5], "float inputs"),
        ("llama", ["--method", "nf4", "--kv-cache", "fp8"], "KV cache"),
        ("gpt_neox", ["--method", "int4", "--kv-cache", "fp8"], "Drop --kv-cache"),
    ],
)
def test_what_no_server_would_take_is_refused_in_the_plan(model_type, flags, message, source_of, command):
    refused = command("plan", source_of(model_type), *flags, "--json")
    assert (refused.code, message in refused.json["error"]) == (2, True), refused.json["error"]


def test_draft_weights_are_declared_float(source, tmp_path):
    extra = {"mtp.fc.weight": torch.randn(128, 256), "model.layers.2.eh_proj.weight": torch.randn(128, 256)}
    save_file(load_file(source / "model.safetensors") | extra, source / "model.safetensors", {"format": "pt"})
    qtool.quantize(source, "fp8-dynamic", tmp_path / "out", no_eval=True)
    ignored = json.loads((tmp_path / "out" / "config.json").read_text())["quantization_config"]["ignore"]
    assert set(ignored) == {"lm_head", r"re:^mtp\..*", r"re:^model\.layers\.2\..*"}


def test_gptq_sees_the_rounded_inputs(source_of, tmp_path, monkeypatch):
    seen, add = [], HessianAccumulator.add
    monkeypatch.setattr(
        HessianAccumulator, "add", lambda self, inputs, *rest: seen.append(inputs) or add(self, inputs, *rest)
    )
    qtool.quantize(source_of(), "nvfp4", tmp_path, samples=4, seq_len=32, no_eval=True)
    assert len(seen) == 16
    seen = seen[4:8] + seen[12:]  # in each block, smoothing first measures the four float inputs
    assert all(len(group.abs().unique()) <= 8 for inputs in seen for group in inputs[0].view(-1, 16))


@pytest.mark.parametrize("method", ["w8a8", "fp8-static", "nvfp4", "mxfp8", "mxfp4", "fp8-dynamic"])
@pytest.mark.mostly_slow
def test_experts_that_transformers_would_misread_make_it_fail(method, tmp_path):
    source, flags = (
        save(tiny_model("qwen3_moe"), tmp_path / "source", torch.bfloat16),
        FLAGS | {"output": tmp_path / "out"},
    )
    is_for_vllm_alone = method not in ("mxfp4", "fp8-dynamic")
    report = qtool.quantize(source, method, **flags)
    if is_for_vllm_alone:
        with pytest.raises(ValueError, match="for vLLM"):
            AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert set(report.runs_on) == {"vllm", "qtool"} | (set() if is_for_vllm_alone else {"transformers"})
    assert report.evaluation.kl < 0.05 and qtool.verify(tmp_path / "out").ok
    if not is_for_vllm_alone:
        stacks, written = stock_in_fp32(tmp_path / "out").model.layers[1].mlp.experts, Written.open(tmp_path / "out")
        assert (
            distance(stacks.down_proj[2].detach(), written.weights("model.layers.1.mlp.experts.2.down_proj.weight"))
            < 0.004
        )


def test_fp8_blocks_have_scales_that_deepgemm_keeps(source_of, tmp_path):
    qtool.quantize(source_of(dtype=torch.bfloat16), "fp8-block", tmp_path, no_eval=True)
    tensors = load_file(tmp_path / "model.safetensors")
    codes, scale = (tensors[f"model.layers.0.self_attn.q_proj.{part}"].float() for part in ("weight", "weight_scale"))
    theirs = torch.exp2(((codes * scale).abs().max() / 448).log2().ceil())  # as vLLM rounds a block again
    assert torch.equal((codes * scale / theirs).to(torch.float8_e4m3fn).float() * theirs, codes * scale)


@pytest.mark.parametrize("layout", ["awq", "gptq"])
def test_fp16_scales_survive_a_cast_to_bf16(layout, tmp_path):
    model = build()
    model.model.layers[0].mlp.up_proj.weight.data *= 1e-4  # its scales are below fp16's normal range
    source = save(model, tmp_path / "source", torch.bfloat16)
    qtool.quantize(source, "int4", tmp_path / "out", format=layout, no_eval=True)
    scales = [t for key, t in load_file(tmp_path / "out/model.safetensors").items() if key.endswith(".scales")]
    assert scales and all(torch.equal(t.bfloat16().half(), t) and t.all() for t in scales)


@pytest.mark.parametrize(
    ("model_type", "flags", "cards", "claim"),
    [
        ("llama", {"method": "int4"}, (7.5, None), "Turing"),
        ("llama", {"method": "w8a8"}, (7.5, 9.0), "fails on Blackwell"),
        ("llama", {"method": "w4a8"}, (7.5, None), "16 bits by default"),
        ("llama", {"method": "int4", "kv_cache": "fp8"}, (8.0, None), "Ampere"),
        ("gemma2", {"method": "int4"}, (8.0, None), "Ampere"),
    ],
)
def test_the_cards_that_vllm_s_source_allows(model_type, flags, cards, claim, source_of, tmp_path):
    in_vllm = qtool.quantize(source_of(model_type), output=tmp_path, device="meta", **flags).runs_on["vllm"]
    assert (in_vllm.min_compute_capability, in_vllm.max_compute_capability) == cards
    assert any(claim in each.text for each in in_vllm.claims)


@pytest.mark.parametrize(
    "scheme", ["granularity: channel, inputs: fp8-static", "granularity: tensor, inputs: fp8-token"]
)
def test_fp8_experts_in_a_pair_that_vllm_refuses_are_not_promised_to_it(scheme, tmp_path):
    (tmp_path / "recipe.yaml").write_text(f"scheme: {{type: fp8, {scheme}}}")
    source = save(tiny_model("qwen3_moe"), tmp_path / "source")
    try:
        report = qtool.quantize(source, recipe=tmp_path / "recipe.yaml", format="compressed-tensors", device="meta")
    except qtool.InputError as refusal:
        assert "vLLM takes FP8 experts" in str(refusal)
    else:
        assert "vllm" not in report.runs_on


@pytest.mark.parametrize("method", ["int4", "fp8-dynamic"])
def test_a_mixture_that_only_vllm_serves_is_written_for_it_by_default(method, tmp_path):
    report = qtool.quantize(save(tiny_model("granitemoe"), tmp_path / "source"), method, tmp_path / "out", **QUICK)
    assert (report.format, set(report.runs_on)) == ("compressed-tensors", {"vllm", "qtool"})
    assert not any("symmetric" in entry.scheme for entry in report.stored_tensors if entry.scheme)
    with pytest.raises(ValueError, match="for vLLM"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "out")
