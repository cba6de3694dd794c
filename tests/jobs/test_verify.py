import shutil

import pytest
import torch
from folders import LAYER, edit_json, failures, reseal
from safetensors.torch import load_file, save_file
from small_models import QUICK, build, save

import qtool
from qtool.common.libraries import is_older


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    reseal(folder)


def flip_a_byte(folder):
    content = bytearray((folder / "model.safetensors").read_bytes())
    content[-5000] ^= 1
    (folder / "model.safetensors").write_bytes(content)


def edit_scheme(folder, **changes):
    edit_json(folder / "config.json", lambda c: c["quantization_config"]["config_groups"]["group_0"].update(changes))
    reseal(folder)


DAMAGE = {
    "flipped byte": (flip_a_byte, "checksums", "model.safetensors has changed"),
    "lost file": (lambda f: (f / "tokenizer.json").unlink(), "checksums", "tokenizer.json is missing"),
    "stale shard": (
        lambda f: shutil.copy(f / "model.safetensors", f / "old.safetensors"),
        "checksums",
        "old.safetensors",
    ),
    "no report": (lambda f: (f / "qtool-report.json").unlink(), "report", "not a finished output"),
    "cut report": (lambda f: (f / "qtool-report.json").write_text("{"), "report", "not valid JSON"),
    "lost scale": (lambda f: edit_tensors(f, lambda t: t.pop(f"{LAYER}.weight_scale")), "structure", LAYER),
    "other bits": (
        lambda f: edit_scheme(f, weights={"type": "int", "num_bits": 8, "symmetric": False, "group_size": 128}),
        "structure",
        "weight_packed",
    ),
    "NaN scale": (lambda f: edit_tensors(f, lambda t: t[f"{LAYER}.weight_scale"][0].fill_(torch.nan)), "finite", LAYER),
    "unknown key": (lambda f: edit_scheme(f, surprise=1), "loads", "loader fails"),
    "shifted zeros": (
        lambda f: edit_tensors(f, lambda t: t[f"{LAYER}.weight_zero_point"].sub_(0x22222222)),
        "evaluation",
        "the report says",
    ),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_found_and_named(kind, result):
    damage, check, detail = DAMAGE[kind]
    if check == "loads" and is_older("compressed-tensors", "0.21"):
        pytest.skip("this loader has a fault of its own with asymmetric integers, so its failure is no finding")
    damage(result)
    assert detail in failures(qtool.verify(result, quick=check != "evaluation", device="cpu"))[check]


def test_the_layer_errors_point_at_the_damaged_layer(result):
    DAMAGE["shifted zeros"][0](result)
    assert max(qtool.verify(result).evaluation.layers, key=lambda layer: layer.error).name == LAYER


def test_an_index_that_disagrees_with_its_shards_fails(source_of, tmp_path, monkeypatch):
    monkeypatch.setattr("qtool.storage.shards.SHARD_BYTES", 100_000)
    qtool.quantize(source_of(), "int4", tmp_path, no_eval=True)
    shard = sorted(tmp_path.glob("*.safetensors"))[-1]
    tensors = load_file(shard)
    lost, _ = tensors.popitem()
    save_file(tensors, shard)
    reseal(tmp_path)
    assert lost in failures(qtool.verify(tmp_path, quick=True))["structure"]


def test_without_the_source_it_says_what_it_could_not_check(source, tmp_path):
    qtool.quantize(source, "int4", tmp_path / "out", **QUICK)
    moved = source.rename(tmp_path / "moved")
    verdict = qtool.verify(tmp_path / "out")
    assert verdict.ok
    assert [(c.name, "--against" in c.detail) for c in verdict.checks if c.status == "skipped"] == [
        ("evaluation", True)
    ]
    assert {check.status for check in qtool.verify(tmp_path / "out", against=moved).checks} == {"passed"}


def test_another_float_model_does_not_pass_for_the_source(result, source_of, tmp_path):
    other = build()
    other.model.norm.weight.data.mul_(2)
    assert "evaluation" in failures(qtool.verify(result, against=save(other, tmp_path / "other")))
    with pytest.raises(qtool.InputError, match="other layers"):
        qtool.verify(result, against=source_of("gpt2"))


def test_a_gate_with_nothing_to_judge_fails(source_of, tmp_path):
    qtool.quantize(source_of(), "int4", tmp_path, no_eval=True)
    assert qtool.verify(tmp_path, quick=True).ok
    assert "quality" in failures(qtool.verify(tmp_path, quick=True, max_kl=1))
    assert "quality" in failures(qtool.verify(tmp_path, max_kl=1e-9, eval_samples=2))


@pytest.mark.parametrize(
    "step",
    [
        "transformers.AutoModelForCausalLM.from_pretrained",
        "transformers.AutoTokenizer.from_pretrained",
        "transformers.LlamaForCausalLM._from_config",
        "qtool.evaluation.evaluate.next_token_scores",
    ],
)
@pytest.mark.parametrize("allocate", [lambda: torch.empty(2**58), lambda: bytearray(2**60)], ids=["torch", "python"])
def test_running_out_of_memory_is_the_machine_s_fault_and_no_finding(step, allocate, command, result, monkeypatch):
    monkeypatch.setattr(step, lambda *args, **kwargs: allocate())
    done = command("verify", result, "--json")
    assert (done.code, "Out of memory" in done.json.get("error", "")) == (3, True)


@pytest.mark.parametrize("name", ["special_tokens_map.json", "added_tokens.json", "chat_template.json"])
def test_a_file_that_a_loader_would_use_may_not_be_added(name, command, result):
    (result / "my-notes.md").write_text("Harmless.")
    assert command("verify", result, "--quick").code == 0
    (result / name).write_text('{"eos_token": "~"}' if "special" in name else "{}")
    done = command("verify", result, "--quick")
    assert (done.code, name in done.out) == (1, True)


def swap_two_tokens(tokenizer):
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["^"], vocabulary["~"] = vocabulary["~"], vocabulary["^"]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda f: edit_json(f / "tokenizer.json", swap_two_tokens), "tokenizer's vocabulary"),
        (lambda f: edit_json(f / "tokenizer.json", lambda t: t.update(normalizer={"type": "Lowercase"})), "probe text"),
        (lambda f: edit_json(f / "tokenizer_config.json", lambda t: t.update(eos_token="~")), "special tokens"),
        (lambda f: edit_json(f / "generation_config.json", lambda g: g.update(eos_token_id=5)), "stop tokens"),
        (lambda f: (f / "chat_template.jinja").unlink(), "chat template"),
        (lambda f: (f / "chat_template.jinja").write_text("{{ messages[0].content }}"), "chat template"),
        (lambda f: (f / "tokenizer.json").write_text("{"), "No usable tokenizer"),
    ],
)
@pytest.mark.mostly_slow
def test_with_no_report_what_a_loader_does_to_text_is_held_to_the_source(change, named, result, source_of):
    (result / "qtool-report.json").unlink()
    assert failures(qtool.verify(result, against=source_of(), **QUICK)) == {}
    change(result)
    assert named in failures(qtool.verify(result, against=source_of(), **QUICK))["tokenizer"]
