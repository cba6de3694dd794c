"""A setting that changes a model's output is carried into a GGUF or MLX result, or refused by name."""

import copy

import gguf
import pytest
import torch
import transformers
from folders import edit_config
from laptop_models import FAMILIES, family_model
from llama_cpp import PROMPT, last_logits, needs_llama_cpp
from small_models import save, token_ids, tokenizer

import qtool
from qtool.model.structure.probing import DECODER_SETTINGS, setting_that_matters
from qtool.outputs.gguf.families.catalog import FAMILIES as IN_GGUF
from qtool.outputs.mlx.families import FAMILIES as IN_MLX


@pytest.mark.parametrize("layout", ["gguf", "mlx"])
def test_a_key_that_a_later_transformers_acts_on_is_refused_and_an_idle_one_is_not(layout, source, monkeypatch):
    forward = transformers.models.llama.modeling_llama.LlamaMLP.forward

    def with_a_new_key(self, inputs):
        return forward(self, inputs) * getattr(self.config, "mlp_gain", 1)

    monkeypatch.setattr("transformers.models.llama.modeling_llama.LlamaMLP.forward", with_a_new_key)
    edit_config(source, is_llama_config=True, unsloth_version="2026.1", pretraining_tp=2)
    assert qtool.quantize(source, "int4", format=layout, device="meta").ok
    edit_config(source, mlp_gain=1.5)
    with pytest.raises(qtool.InputError, match=r"the setting mlp_gain = 1\.5"):
        qtool.quantize(source, "int4", format=layout, device="meta")


@pytest.mark.parametrize("model_type", IN_GGUF)
def test_the_experiment_runs_on_each_family_at_its_real_size(model_type):
    config = transformers.AutoConfig.for_model(model_type, trainer_note="idle")
    assert setting_that_matters(config, DECODER_SETTINGS) is None


def other_values(key, value):
    if isinstance(value, bool) or key == "is_causal":
        return [value is False]
    if isinstance(value, float):
        return [0.05 if "eps" in key else value * 0.3 + 0.01, None]
    return {str: ["relu"], int: [(value or 0) + 1] if isinstance(value, int) else [], type(None): [3]}.get(
        type(value), []
    )


@torch.no_grad()
def variants(family, ids):
    """Each change of one setting with which transformers runs the family and gives other logits."""
    usual = family_model(family)
    expected, settings = usual(ids).logits, usual.config.to_dict() | {"is_causal": True}
    sizes = ("_size", "_heads", "_layers", "_dim", "_id", "_experts", "_embeddings", "_range", "model_type", "_version")
    changes = [{key: new} for key in settings if not key.endswith(sizes) for new in other_values(key, settings[key])]
    changes += [{"tie_word_embeddings": not settings["tie_word_embeddings"]}, {"head_dim": 96}]
    if "rope_theta" in (rotary := settings["rope_parameters"] or {}):
        further = {"partial_rotary_factor": 0.5, "truncate": False, "beta_fast": 2.0, "attention_factor": 1.5}
        further |= {"mscale": 3.0, "factor": 3.0}
        changes += [{"rope_parameters": rotary | {key: value}} for key, value in further.items()]
    for change in changes:
        try:
            model = family_model(family, **copy.deepcopy(change))
            found = model(ids).logits
        except Exception:
            continue
        if not torch.allclose(found, expected, atol=1e-5):
            yield change, model, found[0]


def faults(family, ids, run, tmp_path, **flags):
    found, count = [], 0
    for count, (change, model, expected) in enumerate(variants(family, ids), 1):
        source, out = save(model, tmp_path / f"source{count}"), tmp_path / f"out{count}"
        try:
            qtool.quantize(source, "int8", out, no_eval=True, **flags)
        except qtool.InputError:
            continue
        try:
            run(out, expected)
        except Exception as error:
            found.append((change, repr(error)[-120:]))
    assert count > 2
    return found


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "phi3_long"])
def test_llama_cpp_follows_every_setting_that_is_not_refused(family, tmp_path):
    prompt = PROMPT[:14].strip()

    def run(out, expected):
        fields = gguf.GGUFReader(out / "model.gguf").fields
        if any(key.endswith(".context_length") and fields[key].contents() < ids.numel() for key in fields):
            return  # the file gives a window that it cannot follow as its context, and llama.cpp stops there
        found = last_logits(out / "model.gguf", tmp_path, prompt)
        expected = qtool.load(out)(ids).logits[0] if family == "gpt_oss" else expected  # it rounds YaRN's ramp
        assert (found - expected[-1]).norm() < 0.005 * found.norm()

    ids = tokenizer()(prompt, return_tensors="pt").input_ids
    assert faults(family, ids, run, tmp_path, gguf_type="F16") == []


@pytest.mark.slow
@pytest.mark.parametrize("family", [name for name, (model_type, _) in FAMILIES.items() if model_type in IN_MLX])
def test_mlx_lm_follows_every_setting_that_is_not_refused(family, tmp_path):
    mx, mlx_lm, ids = pytest.importorskip("mlx.core"), pytest.importorskip("mlx_lm"), token_ids(1, 3)

    def run(out, expected):
        found = torch.tensor(mlx_lm.load(str(out))[0](mx.array(ids.tolist())).tolist())[0]
        assert (found - qtool.load(out)(ids).logits[0]).norm() < 0.001 * found.norm()
        assert (found - expected).norm() < 0.1 * found.norm()

    assert faults(family, ids, run, tmp_path, format="mlx") == []
