from collections import OrderedDict

import gguf
import pytest
import torch
import transformers
from safetensors.torch import load_file
from small_models import QUICK, WIDE, token_ids

import qtool
from qtool.methods.gptq import head
from qtool.methods.log import Log
from qtool.model.block import Call
from qtool.model.layers import Layer
from qtool.model.plain import Samples
from qtool.numeric.catalog import named_format

COARSE_TABLE = "scheme: {type: int8}, rules: [{match: embed_tokens, scheme: {type: int2}}]"
JOB = QUICK | {"format": "gguf", "samples": 32, "no_eval": True}


@pytest.mark.parametrize(
    ("tied", "name", "own_name"),
    [(True, "model.embed_tokens.weight", "token_embd.weight"), (False, "lm_head.weight", "output.weight")],
)
@torch.no_grad()
@pytest.mark.mostly_slow
def test_the_logits_lose_less_than_with_nearest_rounding(tied, name, own_name, source_of, tmp_path):
    source = source_of(**WIDE, tie_word_embeddings=tied)
    hidden = transformers.AutoModelForCausalLM.from_pretrained(source).model(token_ids(8)).last_hidden_state
    weight, errors, notes = load_file(source / "model.safetensors")[name], {}, {}
    for method in ("int4", "gptq"):
        report = qtool.quantize(source, method, tmp_path / method, **JOB)
        stored = next(t for t in gguf.GGUFReader(tmp_path / method / "model.gguf").tensors if t.name == own_name)
        lost = torch.from_numpy(gguf.dequantize(stored.data, stored.tensor_type)) - weight
        errors[method] = (hidden @ lost.T).square().sum()
        notes[method] = next(entry.note for entry in report.tensors if entry.name == name)
    assert errors["gptq"] < 0.8 * errors["int4"]
    assert notes["int4"] is None and notes["gptq"].startswith("GPTQ")


@pytest.mark.slow
def test_bands_of_rows_are_rounded_as_the_whole_is(source_of, tmp_path, monkeypatch):
    whole = qtool.quantize(source_of(**WIDE), "gptq", tmp_path / "whole", **JOB)
    monkeypatch.setattr(head, "_BAND_WEIGHTS", 200 * 256)
    qtool.quantize(source_of(**WIDE), "gptq", tmp_path / "bands", **JOB)
    one, other = (qtool.load(tmp_path / name).float()(token_ids()).logits for name in ("whole", "bands"))
    assert whole.ok and (one - other).norm() < 1e-3 * one.norm()


@pytest.mark.parametrize(("tied", "step"), [(False, "round_head"), (True, "BlockLoop._round_heads")])
@pytest.mark.slow
def test_a_run_that_stops_at_the_head_goes_on_to_the_same_bytes(tied, step, source_of, tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    unbroken = qtool.quantize(source_of(**WIDE, tie_word_embeddings=tied), "gptq", tmp_path / "unbroken", **JOB)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(f"qtool.jobs.quantize.block_loop.{step}", interrupt)
        qtool.quantize(source_of(**WIDE, tie_word_embeddings=tied), "gptq", tmp_path / "out", **JOB)
    resumed = qtool.quantize(source_of(**WIDE, tie_word_embeddings=tied), "gptq", tmp_path / "out", **JOB)
    assert "Resumed an interrupted run, after 1 of 2 blocks." in resumed.notes
    assert resumed.files["model.gguf"] == unbroken.files["model.gguf"]
    assert resumed.tensors == unbroken.tensors


@pytest.mark.parametrize("tied", [True, False])
@torch.no_grad()
@pytest.mark.mostly_slow
def test_the_blocks_make_up_for_the_error_of_a_quantized_embedding(tied, source_of, tmp_path):
    kl = {}
    for layers in ("embedding", "[embedding, linear]"):
        (tmp_path / "r.yaml").write_text(f"{{layers: {layers}, rounding: compensated, {COARSE_TABLE}}}")
        flags = {"recipe": tmp_path / "r.yaml", "output": tmp_path / "out", "seq_len": 128, "overwrite": True}
        kl[layers] = qtool.quantize(source_of(tie_word_embeddings=tied), **flags).evaluation.kl
    assert kl["[embedding, linear]"] < 0.85 * kl["embedding"]


def test_in_a_plain_module_too_a_layer_makes_up_for_the_embedding_before_it(tmp_path):
    ids = torch.randint(40, (4000,))
    module = torch.nn.Sequential(OrderedDict(embed_tokens=torch.nn.Embedding(40, 64), top=torch.nn.Linear(64, 8)))
    (tmp_path / "r.yaml").write_text(f"{{layers: [embedding, linear], {COARSE_TABLE}}}")
    nearest, compensated = (
        qtool.quantize_module(module, recipe=tmp_path / "r.yaml", rounding=rounding, calibration=[ids])
        for rounding in ("nearest", "compensated")
    )
    assert qtool.compare(module, compensated, ids).mse < 0.2 * qtool.compare(module, nearest, ids).mse


def test_a_head_whose_inputs_have_nothing_in_common_is_still_weighed_by_them():
    inputs, weight, int3 = torch.randn(500, 64) * torch.randn(64).exp(), torch.randn(90, 64), named_format("int3")
    rounded = head.round_head(Layer("head", "head", 90, 64), weight, int3, Samples([Call((inputs,))], {}), Log())
    weighed, blind = ((inputs @ (each.decode() - weight).T).norm() for each in (rounded, int3.quantize(weight)))
    assert weighed < 0.9 * blind
