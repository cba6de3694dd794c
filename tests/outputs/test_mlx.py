"""MLX folders, run by mlx-lm itself."""

import json

import pytest
import torch
from folders import edit_json, failures
from laptop_models import FAMILIES, YARN, family_model
from small_models import QUICK, build, save, small_adapter, token_ids
from vision_models import wrapped

import qtool
from qtool.outputs.mlx.families import FAMILIES as IN_MLX

mx = pytest.importorskip("mlx.core")
mlx_lm = pytest.importorskip("mlx_lm")
IDS = token_ids(1, 8)


@torch.no_grad()
def distance(folder, ids=IDS):
    """Between mlx-lm's logits and those of the model that qtool evaluates."""
    model, _ = mlx_lm.load(str(folder))
    found = torch.tensor(model(mx.array(ids.tolist())).astype(mx.float32).tolist())
    expected = qtool.load(folder).float()(ids).logits
    return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=() if name in ("llama", "gemma3", "qwen3_moe") else pytest.mark.slow)
        for name, (model_type, _) in FAMILIES.items()
        if model_type in IN_MLX
    ],
)
@pytest.mark.mostly_slow
def test_mlx_lm_gives_the_logits_that_qtool_evaluates(family, tmp_path):
    source = save(family_model(family), tmp_path / "source")
    report = qtool.quantize(source, "int8", tmp_path / "out", format="mlx", shard_size="200kB", **QUICK)
    assert report.evaluation.kl < 0.002
    has_lost_its_window = any("within 8 tokens" in note for note in report.notes)
    assert distance(tmp_path / "out", IDS if has_lost_its_window else token_ids(1, 16)) < 1e-3
    assert not failures(qtool.verify(tmp_path / "out", quick=True))


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
@pytest.mark.mostly_slow
def test_every_width_is_rounded_against_the_stored_scale_and_bias(bits, source_of, tmp_path):
    (tmp_path / "recipe.yaml").write_text(f"scheme: {{type: int{bits}}}\nrounding: compensated")
    source, flags = source_of(dtype=torch.bfloat16), {"samples": 4, "seq_len": 32, "no_eval": True}
    qtool.quantize(source, output=tmp_path / "out", format="mlx", recipe=tmp_path / "recipe.yaml", **flags)
    stored, model = mx.load(str(tmp_path / "out/model.safetensors")), qtool.load(tmp_path / "out")
    for name in ("model.embed_tokens", "model.layers.1.mlp.down_proj"):
        assert stored[f"{name}.scales"].dtype == stored[f"{name}.biases"].dtype == mx.bfloat16
        grid = [stored[f"{name}.{part}"].astype(mx.float32) for part in ("scales", "biases")]
        theirs = torch.tensor(mx.dequantize(stored[f"{name}.weight"], *grid, group_size=64, bits=bits).tolist())
        torch.testing.assert_close(model.get_submodule(name).packed.decode(), theirs, atol=1e-7, rtol=1e-6)


@pytest.mark.parametrize("stacked_source", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.slow
def test_a_budget_mixes_widths_among_the_stacks_of_experts_too(stacked_source, tmp_path):
    source = save(family_model("mixtral"), tmp_path / "source", save_original_format=not stacked_source)
    report = qtool.quantize(source, "awq", tmp_path / "out", format="mlx", bits=5.3, samples=4, **QUICK)
    assert 5.1 < report.bits_per_weight <= 5.3
    assert len({entry.scheme for entry in report.stored_tensors if ".experts." in entry.name}) > 1
    assert distance(tmp_path / "out") < 1e-3
    assert not failures(qtool.verify(tmp_path / "out", quick=True))


@pytest.mark.slow
def test_mlx_lm_s_own_folder_is_scored_and_is_further_from_the_float_model(command, source):
    mlx_lm.convert(str(source), "theirs", quantize=True)
    ours = qtool.quantize(source, "awq", "ours", format="mlx", samples=32, seq_len=32, no_eval=True)
    assert distance("theirs") < 1e-3
    ranked = command("compare", "theirs", "ours", "--seq-len", 32, "--eval-samples", 4, "--json").json["folders"]
    assert [each["folder"] for each in ranked] == ["ours", "theirs"] and ranked[0]["kl"] < 0.6 * ranked[1]["kl"]
    assert ours.output_bytes == pytest.approx(ranked[1]["output_bytes"], rel=0.002)
    assert json.loads((source.parent / "ours/config.json").read_text())["quantization"]["group_size"] == 64


@pytest.mark.parametrize(
    ("model_type", "changes", "flags", "message"),
    [
        ("gpt2", {}, [], "cannot write GPT2LMHeadModel"),
        ("gemma2", {"rope_parameters": dict(YARN)}, [], "yarn RoPE scaling"),
        ("qwen3", {"rope_parameters": YARN | {"truncate": False}}, [], "truncate = False"),
        ("llama", {"is_causal": False}, [], "is_causal = False"),
        ("llama", {}, ["--method", "nf4"], "only integers"),
        ("llama", {}, ["--group-size", 16], "32, 64 or 128"),
        ("mixtral", FAMILIES["mixtral"][1], ["--skip", "experts.0"], "one tensor of one scheme"),
    ],
)
def test_what_mlx_lm_would_get_wrong_is_refused_in_the_plan(model_type, changes, flags, message, command, tmp_path):
    done = command("plan", save(build(model_type, **changes), tmp_path / "source"), "--format", "mlx", *flags)
    assert (done.code, message in done.err) == (2, True), done.err


@torch.no_grad()
def test_mlx_lm_gives_the_source_s_logits_with_longrope_on_a_short_text(tmp_path):
    rotary = FAMILIES["phi3_long"][1]["rope_parameters"] | {"long_factor": [9.0] * 12}
    model, ids = family_model("phi3_long", rope_parameters=rotary), token_ids(1, 16)
    qtool.quantize(save(model, tmp_path / "source"), "int8", tmp_path / "out", format="mlx", no_eval=True)
    found = torch.tensor(mlx_lm.load(str(tmp_path / "out"))[0](mx.array(ids.tolist())).tolist())
    assert (found - model(ids).logits).norm() < 0.03 * found.norm()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_that_unties_a_head_which_mlx_lm_always_ties_is_refused(command, tmp_path):
    source = save(family_model("lfm2"), tmp_path / "source")
    small_adapter(source, tmp_path / "lora", target_modules=["q_proj"], modules_to_save=["lm_head"])
    done = command("plan", "lora", "--format", "mlx")
    assert (done.code, "lm_head that is not tied" in done.err) == (2, True), done.err


@pytest.mark.parametrize("wrapper", ["qwen3_5", "gemma4"])
def test_mlx_lm_runs_the_text_part_of_a_vision_language_model(wrapper, tmp_path):
    model = wrapped(wrapper)
    source = save(model, tmp_path / "source")
    (source / "README.md").write_text("---\npipeline_tag: image-text-to-text\n---\n")
    report = qtool.quantize(source, "int8", tmp_path / "out", format="mlx", **QUICK)
    assert report.evaluation.kl < 0.002 and distance(tmp_path / "out", token_ids(1, 16)) < 1e-3
    assert "pipeline_tag: text-generation" in (tmp_path / "out/README.md").read_text()
    assert not failures(qtool.verify(tmp_path / "out", quick=True))


def test_mlx_lm_stops_at_tokens_that_only_the_text_config_names(tmp_path):
    source = save(wrapped("qwen3_5"), tmp_path / "source")
    (source / "generation_config.json").unlink()
    edit_json(source / "config.json", lambda config: config["text_config"].update(eos_token_id=[2, 500]))
    qtool.quantize(source, "int8", tmp_path / "out", format="mlx", no_eval=True)
    assert {2, 500} <= mlx_lm.load(str(tmp_path / "out"))[1].eos_token_ids


def test_mlx_lm_computes_qwen3_5_s_yarn(tmp_path):
    rotary = FAMILIES["qwen3.5"][1]["rope_parameters"] | YARN
    source = save(family_model("qwen3.5", rope_parameters=rotary), tmp_path / "source")
    qtool.quantize(source, "int8", tmp_path / "out", format="mlx", no_eval=True)
    assert distance(tmp_path / "out", token_ids(1, 48)) < 1e-3
