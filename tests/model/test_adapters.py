"""Adapters as sources. peft is the oracle: the model as it runs with its adapter, and its own merge."""

import dataclasses
import json
import shutil

import peft
import pytest
import torch
import transformers
from folders import edit_json, failures
from laptop_models import family_model
from safetensors.torch import load_file
from small_models import CPU, QUICK, save, token_ids, tokenizer, weight_bytes

import qtool
from qtool.model.adapters.adapted import open_model
from qtool.model.streaming.whole import whole_model
from qtool.model.structure.skeleton import float_skeleton
from qtool.storage import adapter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
UNTIED = {"tie_word_embeddings": False}
CASES = {
    "plain": ("llama", {}, {}),
    "rsLoRA": ("llama", {}, {"use_rslora": True, "target_modules": "all-linear"}),
    "DoRA": ("llama", UNTIED, {"use_dora": True, "target_modules": ["up_proj", "embed_tokens"]}),
    "patterns": ("llama", {}, {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"layers.1.self_attn.q_proj": 40}}),
    "biases": ("llama", {}, {"bias": "all"}),
    "lora_bias": ("llama", {}, {"lora_bias": True}),
    "embedding": ("llama", UNTIED, {"target_modules": ["embed_tokens", "lm_head"]}),
    "tied embedding": ("llama", {}, {"target_modules": ["embed_tokens"]}),
    "saved modules": ("llama", {}, {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "trained tokens": ("llama", {}, {"trainable_token_indices": token_ids()[0, :3].tolist()}),
    "Conv1D": ("gpt2", {}, {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True, "use_dora": True}),
}


@torch.no_grad()
def trained(base, folder, **settings):
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=8, **settings)).eval()
    for parameter in (each for each in model.parameters() if each.requires_grad):
        parameter.add_(torch.randn_like(parameter) * 0.05)
    model.save_pretrained(folder)
    return model


def loaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@torch.no_grad()
def logits_as_read(name, ids):
    source = open_model(name)
    skeleton, checkpoint = float_skeleton(source.checkpoint, compare_ties=True)
    return whole_model(skeleton, skeleton.weights_in(checkpoint), source.folder, CPU)(ids).logits


@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_the_merged_model_computes_what_the_adapter_did(case, source_of, tmp_path):
    model_type, changes, settings = CASES[case]
    base = source_of(model_type, **changes)
    expected = trained(loaded(base), tmp_path, **settings)(token_ids()).logits
    assert (expected - loaded(base)(token_ids()).logits).norm() > 0.005 * expected.norm()
    torch.testing.assert_close(logits_as_read(tmp_path, token_ids()), expected, atol=2e-4, rtol=1e-3)


def test_one_command_gives_what_quantizing_peft_s_merge_does(source, command, tmp_path):
    merged = trained(loaded(source), tmp_path / "lora").merge_and_unload()
    for part in (merged, tokenizer()):
        part.save_pretrained(tmp_path / "merged")
    expected = qtool.quantize(tmp_path / "merged", "int8", "direct", no_eval=True)
    made = command("quantize", "lora", "--method", "int8", "--seq-len", 32, "--json")
    assert (made.code, made.json["source"], made.json["adapter"]) == (0, str(source), str(tmp_path / "lora"))
    one, other = (loaded(folder)(token_ids()).logits for folder in ("out", expected.output))
    assert (one - other).norm() < 1e-3 * one.norm() and not list((tmp_path / "out").glob("adapter*"))
    assert {check.status for check in qtool.verify("out").checks} == {"passed"}
    assert "evaluation" in failures(qtool.verify("out", against=source))
    assert "nothing was done" in command("quantize", "lora", "--method", "int8", "--seq-len", 32).out

    moved = source.rename(tmp_path / "moved")
    assert "--adapter lora" in command("plan", "lora").err
    assert command("quantize", moved, "--adapter", "lora", "--method", "int8", "--no-eval", "-o", "again").code == 0
    assert weight_bytes(tmp_path / "again") == weight_bytes(tmp_path / "out")


@pytest.mark.parametrize("saved", [None, ["embed_tokens", "lm_head"]])
@torch.no_grad()
def test_added_tokens_bring_their_rows_and_their_tokenizer(saved, source_of, tmp_path):
    own, base = transformers.AutoTokenizer.from_pretrained(source_of()), loaded(source_of())
    own.add_tokens(["<tool>", "<done>"])
    base.resize_token_embeddings(len(own), mean_resizing=False)
    ids = torch.tensor([[5, 512, 9, 513]])
    expected = trained(base, tmp_path / "lora", modules_to_save=saved)(ids).logits
    own.save_pretrained(tmp_path / "lora")
    assert qtool.quantize(tmp_path / "lora", "int8", tmp_path / "out", **QUICK).ok
    assert (loaded(tmp_path / "out")(ids).logits - expected).norm() < 0.02 * expected.norm()
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out")("<done>").input_ids == [513]


@torch.no_grad()
def test_a_classifier_s_adapter_brings_its_head(source_of, tmp_path):
    kind = transformers.AutoModelForSequenceClassification
    model = trained(kind.from_pretrained(source_of(), num_labels=1), tmp_path / "lora", task_type="SEQ_CLS")
    report = qtool.quantize(tmp_path / "lora", "int8", tmp_path / "out", eval_samples=40)  # it has no padding token
    found, expected = (each(token_ids(1)).logits for each in (kind.from_pretrained(tmp_path / "out"), model))
    assert report.evaluation.measure == "logits"
    torch.testing.assert_close(found, expected, atol=0.01, rtol=0.02)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"peft_type": "IA3"}, "its kind is IA3"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"lora_alpha": "16"}, "lora needs fixing: 'lora_alpha'"),
        ({"lora_alpha": None}, "lora needs fixing: 'lora_alpha'"),
        ({"alpha_pattern": {"q_proj(": 4}}, "lora needs fixing: 'alpha_pattern.q_proj("),
        ({"peft_version": "9.0.0", "use_a_new_trick": True}, "use_a_new_trick"),
        ({"base_model_name_or_path": "gpt2"}, "may not be its base"),
        ({"base_model_name_or_path": "qwen3"}, "may not be its base"),
    ],
)
def test_what_cannot_be_merged_exactly_is_refused_by_name(settings, message, source_of, command, tmp_path):
    trained(loaded(source_of()), tmp_path / "lora")
    if base := settings.get("base_model_name_or_path"):
        settings = {"base_model_name_or_path": str(source_of(base))}
    edit_json(tmp_path / "lora/adapter_config.json", lambda config: config.update(settings))
    done = command("plan", "lora")
    assert (done.code, message in done.err) == (2, True), done.err


def test_an_adapter_beside_whole_weights_is_never_copied_as_an_orphan(source, command, tmp_path):
    trained(loaded(source), tmp_path / "lora")
    shutil.copytree(tmp_path / "lora", source, dirs_exist_ok=True)
    refused = command("quantize", source, "--method", "int4")
    assert (refused.code, "--adapter" in refused.err, "move the adapter's files" in refused.err) == (2, True, True)
    made = command("quantize", source, "--adapter", source, "--method", "int4", "--no-eval", "--json")
    assert made.code == 0 and "adapter" not in json.dumps(made.json["files"])


@pytest.mark.parametrize("added", [{"unsloth_training_method": "lora"}, {"trainer_version": "1.0"}])
@torch.no_grad()
def test_keys_that_trainers_add_are_passed_over_as_peft_does(added, source_of, tmp_path):
    trained(loaded(source_of()), tmp_path)
    edit_json(tmp_path / "adapter_config.json", lambda config: config.update(added))
    expected = peft.PeftModel.from_pretrained(loaded(source_of()), tmp_path)(token_ids()).logits
    torch.testing.assert_close(logits_as_read(tmp_path, token_ids()), expected, atol=2e-4, rtol=1e-3)


def test_each_option_of_peft_s_is_merged_or_refused():
    known = adapter._UNDERSTOOD | adapter._NOT_MERGED
    is_newer = tuple(map(int, peft.__version__.split(".")[:2])) > adapter._NEWEST_KNOWN_PEFT
    assert is_newer or {field.name for field in dataclasses.fields(peft.LoraConfig)} <= known


@torch.no_grad()
def test_an_adapter_for_the_text_model_is_merged_into_its_wrapper(tmp_path):
    text = family_model("qwen3.5")
    vision = {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 2, "out_hidden_size": 128}
    config = transformers.AutoConfig.for_model("qwen3_5", text_config=text.config.to_dict(), vision_config=vision)
    wrapper = transformers.AutoModelForImageTextToText.from_config(config)
    wrapper.get_decoder().load_state_dict(text.model.state_dict())
    base = loaded(save(wrapper, tmp_path / "base"))
    before = base(token_ids()).logits
    expected = trained(base, tmp_path / "lora", target_modules=["q_proj", "in_proj_qkv", "up_proj"])(token_ids()).logits
    assert not any("language_model" in name for name in load_file(tmp_path / "lora/adapter_model.safetensors"))
    assert (expected - before).norm() > 0.005 * expected.norm()
    torch.testing.assert_close(logits_as_read(tmp_path / "lora", token_ids()), expected, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("kept_in", ["chat_template.jinja", "tokenizer_config.json"])
def test_a_tokenizer_with_no_chat_template_gets_the_base_s(kept_in, source, tmp_path):
    if kept_in == "tokenizer_config.json":
        (source / "chat_template.jinja").unlink()
        edit_json(source / kept_in, lambda config: config.update(chat_template=tokenizer().chat_template))
    trained(loaded(source), tmp_path / "lora")
    tokenizer().save_pretrained(tmp_path / "lora")
    (tmp_path / "lora/chat_template.jinja").unlink()
    qtool.quantize(tmp_path / "lora", "int8", tmp_path / "out", no_eval=True)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == tokenizer().chat_template


def test_another_base_of_the_same_shape_is_named_beside_the_adapter_s_own(source, source_of, command, tmp_path):
    trained(loaded(source_of()), tmp_path / "lora")
    notes = command("plan", source, "--adapter", "lora", "--json").json["notes"]
    assert any(str(source) in note and f"trained on {source_of()}" in note for note in notes)
    assert "trained on" not in command("plan", source_of(), "--adapter", "lora").out


def test_no_symlink_is_needed(source_of, tmp_path, monkeypatch):
    def as_on_windows(*arguments, **options):
        raise OSError(1314, "A required privilege is not held by the client")

    trained(loaded(source_of()), tmp_path / "lora")
    monkeypatch.setattr("os.symlink", as_on_windows)
    assert qtool.quantize(tmp_path / "lora", "int8", tmp_path / "out", no_eval=True).ok
