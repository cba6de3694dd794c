from dataclasses import replace

import pytest
import torch
from small_models import ARCHITECTURES, QUICK, build, opened, save, token_ids, tokenizer
from transformers import AutoModelForCausalLM

import qtool
from qtool.inputs.builtin import builtin_text
from qtool.methods.nearest import round_nearest
from qtool.model.folds import find_folds
from qtool.model.streaming.blocks import load_blocks
from qtool.model.streaming.store import ActivationStore
from qtool.model.streaming.stream import Stream
from qtool.model.trace import trace_graph
from qtool.numeric.catalog import named_format

# For each set of inputs that can be scaled: its first reader, and what absorbs the scale.
LLAMA = {
    "q_proj": "input_layernorm",
    "o_proj": "v_proj",
    "gate_proj": "post_attention_layernorm",
    "down_proj": "up_proj",
}
GEMMA = LLAMA | {"gate_proj": "pre_feedforward_layernorm"}
FOLDS = {
    "llama": LLAMA,
    "qwen3": LLAMA,
    "gemma2": GEMMA,
    "gemma3_text": GEMMA,
    "phi3": {
        "qkv_proj": "input_layernorm",
        "o_proj": "qkv_proj",
        "gate_up_proj": "post_attention_layernorm",
        "down_proj": "gate_up_proj",
    },
    "gpt2": {"c_attn": "ln_1", "c_proj": "c_attn", "c_fc": "ln_2"},
    "gpt_neox": {
        "query_key_value": "input_layernorm",
        "dense": "query_key_value",
        "dense_h_to_4h": "post_attention_layernorm",
    },
    "opt": {"q_proj": "self_attn_layer_norm", "out_proj": "v_proj", "fc1": "final_layer_norm", "fc2": "fc1"},
}


def folds_by_block(folder):
    skeleton, weights = opened(folder)
    stream = Stream.start(skeleton, weights, [token_ids(1)], ActivationStore())
    for block in load_blocks(skeleton, weights, ""):
        probe = stream.call(0)
        yield block, find_folds(block, trace_graph(block, skeleton.layers, probe), probe, seed=0)
        stream.advance(block)


def short_names(folds):
    return {fold.consumers[0].name.rpartition(".")[2]: fold.producer.rpartition(".")[2] for fold in folds}


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_folds_are_found_and_leave_the_logits_unchanged(model_type, source_of):
    model = build(model_type)
    expected = model(token_ids()).logits
    for block, folds in folds_by_block(source_of(model_type)):
        assert short_names(folds) == FOLDS[model_type]
        for fold in folds:
            block = fold.apply(block, fold.shared(torch.randn(len(fold.channels)).exp()))
        assert not model.load_state_dict(block.tensors, strict=False).unexpected_keys
    torch.testing.assert_close(model(token_ids()).logits, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("kv_heads", [4, 1])
def test_values_in_a_fused_qkv_are_scaled_with_any_number_of_kv_heads(kv_heads, source_of):
    model = build("phi3", num_key_value_heads=kv_heads)
    expected = model(token_ids()).logits
    for block, folds in folds_by_block(source_of("phi3", num_key_value_heads=kv_heads)):
        (fold,) = (fold for fold in folds if fold.producer.endswith("qkv_proj"))
        model.load_state_dict(fold.apply(block, fold.shared(torch.randn(128).exp())).tensors, strict=False)
    torch.testing.assert_close(model(token_ids()).logits, expected, atol=1e-3, rtol=1e-3)


def test_a_norm_that_also_feeds_the_residual_stream_is_not_folded(source_of):
    for _, folds in folds_by_block(source_of("opt", do_layer_norm_before=False)):
        assert short_names(folds) == {"out_proj": "v_proj", "fc2": "fc1"}


def test_a_norm_in_bf16_cancels_its_scales_exactly(source_of):
    block, folds = next(folds_by_block(source_of("gemma2", torch.bfloat16)))
    fold = folds[0]
    weight = fold.apply(block, fold.storable(block, torch.rand(128) + 0.5)).tensors[f"{fold.producer}.weight"]
    torch.testing.assert_close(weight.bfloat16().float(), weight, atol=1e-6, rtol=1e-5)


def test_clipping_on_the_hessian_lowers_the_output_error():
    torch.manual_seed(0)
    inputs = torch.randn(2000, 100) @ torch.randn(100, 100) * torch.randn(100).exp()
    weight, format = torch.randn(64, 100), named_format("int4", group_size=64)
    plain, clipped = (
        (inputs @ (round_nearest(weight, hessian, format).decode() - weight).T).square().sum()
        for hessian in (None, inputs.T @ inputs)
    )
    assert clipped < 0.7 * plain


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "gpt2"])
@pytest.mark.mostly_slow
def test_awq_beats_int4_where_some_channels_are_large(model_type, source_of, tmp_path):
    flags = QUICK | {"eval_samples": 128}  # on four windows, the KL's own error is larger than the margin
    plain, scaled = (
        qtool.quantize(source_of(model_type), method, tmp_path / method, rounding="nearest", **flags)
        for method in ("int4", "awq")
    )
    assert scaled.evaluation.kl < 0.9 * plain.evaluation.kl
    assert all(entry.note for entry in scaled.tensors if entry.quantized)


@torch.no_grad()
def test_a_massive_activation_at_one_token_does_not_cost_the_others(tmp_path):
    model, marker = build(), tokenizer().convert_tokens_to_ids("~")
    table, block = model.model.embed_tokens.weight, model.model.layers[0]
    table[:, 7], block.self_attn.o_proj.weight[7] = 0, 0
    table[marker, 7] = 1
    for layer in (block.mlp.gate_proj, block.mlp.up_proj):  # a neuron that fires for the marker alone
        layer.weight[5] = 0
        layer.weight[5, 7] = 2
    source, text = save(model, tmp_path / "source"), builtin_text("calibration")[:6000]
    (tmp_path / "marked.txt").write_text("~".join(text[start : start + 150] for start in range(0, len(text), 150)))
    errors = {}
    for method in ("gptq", "awq"):
        report = qtool.quantize(source, method, tmp_path / method, calib=tmp_path / "marked.txt", samples=32, **QUICK)
        errors[method] = next(each.error for each in report.evaluation.layers if each.name.endswith("0.mlp.down_proj"))
    assert errors["awq"] < 1.1 * errors["gptq"]


@pytest.mark.parametrize(("scheme", "is_held_back"), [("int3", True), ("int4", False)])
@torch.no_grad()
def test_below_four_bits_a_loud_column_is_not_widened_if_it_holds_a_huge_weight(tmp_path, scheme, is_held_back):
    model, plain, with_outlier = build(), 3, 5
    mlp = model.model.layers[0].mlp
    mlp.up_proj.weight[::2] *= 0.05  # so that scaling pays
    mlp.up_proj.weight[[plain, with_outlier]] *= 4
    mlp.down_proj.weight[9, with_outlier] = 20 * mlp.down_proj.weight.std()
    (recipe := tmp_path / "r.yaml").write_text(
        f"{{scheme: {{type: {scheme}}}, transforms: [awq], rounding: compensated}}"
    )
    qtool.quantize(save(model, tmp_path / "source"), output=tmp_path / "out", recipe=recipe, samples=16, **QUICK)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    loaded(token_ids(1))  # which unpacks the weights
    scales = loaded.model.layers[0].mlp.down_proj.weight.norm(dim=0) / mlp.down_proj.weight.norm(dim=0)
    assert scales[plain] > 1.3 * scales.median()
    assert (scales[with_outlier] < 0.7 * scales[plain]) == is_held_back


def test_eight_identical_tokens_are_enough_to_finish(source_of, tmp_path):
    (tmp_path / "same.txt").write_text("~" * 8)
    report = qtool.quantize(source_of(), "awq", tmp_path / "out", calib=tmp_path / "same.txt", **QUICK)
    assert report.ok
    assert any("holds 8 tokens" in note for note in report.notes)


def test_scales_that_would_change_the_block_s_output_are_not_used(source_of, tmp_path, monkeypatch):
    def with_a_false_fold(*args):
        return [replace(fold, offset=1.0) for fold in find_folds(*args) if fold.layer is None]

    monkeypatch.setattr("qtool.methods.scaling.awq.find_folds", with_a_false_fold)
    report = qtool.quantize(source_of(), "awq", tmp_path, rounding="nearest", samples=4, seq_len=32, no_eval=True)
    notes = "".join(entry.note or "" for entry in report.tensors)
    assert "would have changed the output" in notes and "folded into" not in notes
