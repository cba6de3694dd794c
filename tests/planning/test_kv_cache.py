"""llama.cpp's and mlx-lm's KV cache types: their rounding, their measured effect, and `--fit`'s choice among them."""

import gguf
import numpy as np
import pytest
import torch
from hollow import hollow_checkpoint
from laptop_models import family_model
from real_shapes import SHAPES
from small_models import QUICK, save, weight_bytes

import qtool
from qtool.methods.fisher.cache_sensitivities import measured_cache_kl
from qtool.numeric.cache_formats import GGML_CACHES, MLX_CACHES
from qtool.planning import budget

QUICKLY = {"samples": 4, "seq_len": 64, "no_eval": True, "format": "gguf"}


@pytest.mark.parametrize("format", GGML_CACHES, ids=lambda each: each.name)
def test_a_head_that_is_not_rotated_is_rounded_as_by_gguf(format):
    heads = torch.randn(50, 96) * torch.rand(96) ** 4
    heads[0] = 0
    kind = gguf.GGMLQuantizationType[format.name.upper()]
    expected = gguf.dequantize(gguf.quantize(heads.numpy(), kind), kind)
    assert np.allclose(format.rounded(heads, are_keys=True), expected, atol=1e-6)


@pytest.mark.parametrize("format", MLX_CACHES, ids=lambda each: each.name)
def test_mlx_s_types_are_rounded_as_by_mlx(format):
    mx = pytest.importorskip("mlx.core")
    heads = torch.randn(50, 128) + torch.randn(50, 1)
    heads[0] = 0
    expected = mx.dequantize(*mx.quantize(mx.array(heads.numpy()), 64, format.bits), 64, format.bits)
    assert np.allclose(format.rounded(heads, are_keys=True), np.array(expected), atol=1e-5)


def test_the_predicted_effect_is_near_the_evaluated_one(tmp_path, monkeypatch):
    source = save(family_model("llama", head_dim=64), tmp_path / "source")
    predicted = {}

    def recording(statistics, format):
        return predicted.setdefault(format.name, measured_cache_kl(statistics, format))

    monkeypatch.setattr(budget, "measured_cache_kl", recording)
    qtool.quantize(source, "fast", tmp_path / "fit", fit="1GB", **QUICKLY)
    flags = {"gguf_type": "F16", "seq_len": 64, "eval_samples": 16}
    found = qtool.quantize(source, output=tmp_path / "out", kv_cache="q4_0", **flags).evaluation.kl
    assert 0.5 < predicted["q4_0"] / found < 2 and 100 < predicted["q4_0"] / predicted["q8_0"] < 500


def test_fit_takes_a_smaller_cache_only_where_that_pays_and_its_recipe_repeats_the_choice(source_of, tmp_path):
    source = source_of(hidden_size=256, max_position_embeddings=4096)
    plain = qtool.quantize(source, "int4", device="meta", gguf_type="Q2_K", context=4096).fit
    job = {"context": 4096, **QUICKLY}
    memory = plain.total_bytes + plain.reserve_bytes
    roomy = qtool.quantize(source, "fast", tmp_path / "roomy", fit=memory + plain.total_bytes, **job)
    tight = qtool.quantize(source, "fast", tmp_path / "tight", fit=memory, **job)
    forced = qtool.quantize(source, "fast", tmp_path / "forced", fit=memory, kv_cache="f16", **job)
    assert [each.fit.kv_cache for each in (roomy, tight, forced)] == ["f16", "q8_0", "f16"]
    assert tight.fit.total_bytes + tight.fit.reserve_bytes <= memory
    assert tight.bits_per_weight > forced.bits_per_weight + 2
    assert "-ctk q8_0 -ctv q8_0" in tight.running_command and "-ctk" not in forced.running_command
    again = qtool.quantize(source, recipe=tmp_path / "tight/qtool-recipe.yaml", output=tmp_path / "again", **job)
    assert again.fit == tight.fit
    evaluated = qtool.quantize(source, "fast", tmp_path / "tight", fit=memory, **job | {"no_eval": False})
    assert evaluated.fit.kv_cache == "q8_0" and any("were kept" in note for note in evaluated.notes)


@torch.no_grad()
def test_another_cache_type_keeps_the_weights_is_graded_again_and_does_not_reach_qtool_load(source_of, tmp_path):
    job = {"format": "mlx", "max_kl": 100, **QUICK}
    source = source_of(hidden_size=256)
    plain = qtool.quantize(source, "int8", tmp_path, **job)
    before = weight_bytes(tmp_path), qtool.load(tmp_path)(torch.arange(20)[None]).logits.tolist()
    narrow = qtool.quantize(source, "int8", tmp_path, kv_cache="q4_0", **job)
    assert narrow.evaluation.kl > 2 * plain.evaluation.kl and qtool.verify(tmp_path).ok
    assert (weight_bytes(tmp_path), qtool.load(tmp_path)(torch.arange(20)[None]).logits.tolist()) == before


@pytest.mark.parametrize(
    ("family", "changes", "flags", "message"),
    [
        ("llama", {}, {}, "is for --format gguf or mlx"),
        ("llama", {"head_dim": 48}, {"format": "gguf"}, "do not divide the head size, 48"),
        ("deepseek_v3", {}, {"format": "gguf"}, "MLA"),
        ("gemma3", {"head_dim": 64}, {"format": "mlx"}, "sliding window"),
        ("llama", {}, {"kv_cache": "q5_1"}, "q8_0"),
    ],
)
def test_a_type_that_cannot_run_is_refused(family, changes, flags, message, tmp_path):
    source = save(family_model(family, **changes), tmp_path / "source")
    with pytest.raises(qtool.InputError, match=message):
        qtool.quantize(source, "int4", device="meta", **{"kv_cache": "q8_0"} | flags)


def test_a_plan_with_too_few_bits_says_so_first_and_ram_gives_it_more(command, tmp_path):
    model_type, settings = SHAPES["qwen3 30B"]
    source = hollow_checkpoint(tmp_path / "source", model_type, **settings | {"num_hidden_layers": 4})
    job = ["plan", source, "--format", "gguf", "--no-eval", "--device", "meta", "--fit", "530MB"]
    said = " ".join(command(*job).out.split())
    assert said.startswith("This budget leaves") and "--ram" in said and "can be met" not in said
    split = command(*job, "--ram", "610MB", "--json").json
    assert split["warning"] is None and split["bits_per_weight"] > 4
    assert split["fit"]["total_bytes"] <= 530e6 and 450e6 < split["fit"]["ram_bytes"] <= 500e6
    assert "-ngl all --n-cpu-moe" in split["running_command"]
