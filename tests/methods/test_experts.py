import re

import pytest
import torch
from safetensors.torch import load_file
from small_models import DENSE, QUICK, build, opened, save, token_ids
from sweep import close
from transformers import AutoModelForCausalLM

import qtool
from qtool.methods.gptq.rounding import GptqRounding
from qtool.model.folds import find_folds
from qtool.model.streaming.blocks import load_blocks
from qtool.model.streaming.store import ActivationStore
from qtool.model.streaming.stream import Stream
from qtool.model.trace import trace_graph


def moe_model(experts=4):
    sizes = {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128, "intermediate_size": 128}
    model = build("qwen2_moe", num_experts=experts, num_experts_per_tok=2, num_key_value_heads=2, **sizes)
    for layer in model.model.layers:
        layer.mlp.gate.weight.data.normal_(std=0.1)
    return model


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("method", ["int4", "awq", pytest.param("best", marks=pytest.mark.slow)])
@pytest.mark.mostly_slow
def test_experts_are_quantized_and_routers_are_not(method, stacked, tmp_path):
    source = save(moe_model(), tmp_path / "source", save_original_format=not stacked)
    assert any(tensor.dim() == 3 for tensor in load_file(source / "model.safetensors").values()) == stacked
    report = qtool.quantize(source, method, tmp_path / "out", samples=4, **QUICK)
    assert report.format == "compressed-tensors"
    assert {entry.scheme for entry in report.tensors if ".experts." in entry.name} == {"int4, groups of 128, symmetric"}
    routers = [entry for entry in report.tensors if entry.name.endswith("gate.weight")]
    assert len(routers) == 4
    assert not any(entry.quantized for entry in routers)
    stock = AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype=torch.float32)
    assert close(stock(token_ids()).logits, qtool.load(tmp_path / "out")(token_ids()).logits)
    assert qtool.verify(tmp_path / "out").ok


def test_scaling_leaves_the_routers_logits_alone(tmp_path):
    model = moe_model()
    expected = model(token_ids(), output_router_logits=True)
    skeleton, weights = opened(save(model, tmp_path))
    stream = Stream.start(skeleton, weights, [token_ids(1)], ActivationStore())
    for block in load_blocks(skeleton, weights, ""):
        probe = stream.call(0)
        stream.advance(block)
        folds = find_folds(block, trace_graph(block, skeleton.layers, probe), probe, seed=0)
        assert len(folds) == 3
        for fold in folds:
            block = fold.apply(block, fold.shared(torch.randn(len(fold.channels)).exp()))
        model.load_state_dict(block.tensors, strict=False)
    found = model(token_ids(), output_router_logits=True)
    torch.testing.assert_close(found.router_logits, expected.router_logits, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("rounding", ["nearest", "compensated"])
@pytest.mark.mostly_slow
def test_experts_that_no_token_reaches_are_calibrated_on_the_layers_tokens_and_are_reported(rounding, tmp_path):
    source = save(moe_model(16), tmp_path / "source")
    report = qtool.quantize(source, "awq", tmp_path / "out", rounding=rounding, samples=1, seq_len=8, no_eval=True)
    entries = [entry for entry in report.tensors if re.search(r"layers\.0.*experts.*down_proj", entry.name)]
    tokens = [int(re.match(r"\d+", entry.note)[0]) for entry in entries]
    assert (len(tokens), sum(tokens), min(tokens)) == (16, 8 * 2, 0)
    assert len({entry.scheme for entry in entries}) == 1
    assert not any("without data" in entry.note for entry in entries)
    assert all(("GPTQ" in entry.note) == (rounding == "compensated") for entry in entries)


@pytest.mark.parametrize("flags", [{"method": "nf4"}, {"method": "fp8"}, {"method": "int4", "skip": "experts.1"}])
@pytest.mark.mostly_slow
def test_experts_that_transformers_would_get_wrong_go_to_qtools_layout(flags, tmp_path):
    model = moe_model()
    report = qtool.quantize(save(model, tmp_path / "source"), output=tmp_path / "out", **flags, **QUICK)
    assert report.format == "qtool"
    expected = model(token_ids()).logits
    assert (qtool.load(tmp_path / "out")(token_ids()).logits - expected).norm() < 0.2 * expected.norm()


def block_error(source, folder, **flags):
    """By transformers alone, on tokens that the calibration has not seen."""
    qtool.quantize(source, output=folder, no_eval=True, seq_len=64, **flags)
    expected, found = (
        AutoModelForCausalLM.from_pretrained(each, dtype=torch.float32)(token_ids(8)).logits
        for each in (source, folder)
    )
    return float((found - expected).square().sum(-1).median())


def test_experts_make_up_for_the_error_in_the_block_s_output(tmp_path, monkeypatch):
    model = build("mixtral", **DENSE | {"num_hidden_layers": 1}, num_local_experts=4)
    for name, weight in model.named_parameters():
        weight.data *= 4 if "gate_up_proj" in name or "v_proj" in name else 1
    source = save(model, tmp_path / "source")
    corrected = block_error(source, tmp_path / "with", method="gptq", samples=256)
    monkeypatch.setattr("qtool.methods.calibration.two_streams.mixes_plainly", lambda module: False)
    plain = block_error(source, tmp_path / "without", method="gptq", samples=256)
    assert corrected < 0.85 * plain


def test_an_expert_that_saw_no_token_gets_the_hessian_of_its_layer(tmp_path, monkeypatch):
    seen, round_stacks = {}, GptqRounding.round

    def watched(self, stacks, statistics, log):
        seen.update({name: each.hessian.clone() for name, each in zip(stacks[0].names, statistics, strict=True)})
        return round_stacks(self, stacks, statistics, log)

    monkeypatch.setattr(GptqRounding, "round", watched)
    source = save(moe_model(16), tmp_path / "source")
    report = qtool.quantize(source, "gptq", tmp_path / "out", samples=1, seq_len=8, no_eval=True)
    unreached = [entry.name for entry in report.tensors if (entry.note or "").startswith("0 calibration tokens")]
    first = next(name for name in unreached if "layers.0" in name and "gate_proj" in name).removesuffix(".weight")
    shared = seen["model.layers.0.mlp.shared_expert.gate_proj"]  # it reads the same tokens, all of them
    assert torch.cosine_similarity(seen[first].flatten(), shared.flatten(), 0) > 0.8
    assert torch.linalg.matrix_rank(seen[first.replace("gate_proj", "down_proj")]) > 4
