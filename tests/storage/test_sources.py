"""Checkpoints as people have them."""

import json
import pickle

import pytest
import torch
from folders import edit_config
from safetensors.torch import load_file, save_file
from small_models import QUICK, build, model_files, save, token_ids
from transformers import AutoModelForCausalLM

import qtool

DATA_FREE = {"method": "int4", "no_eval": True, "device": "cpu"}


def as_shards(tensors, folder):
    places = {name: f"pytorch_model-{index % 2}.bin" for index, name in enumerate(tensors)}
    for file in set(places.values()):
        torch.save({name: tensors[name] for name in tensors if places[name] == file}, folder / file)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))


PICKLED = {
    "bin": lambda tensors, folder: torch.save(tensors, folder / "pytorch_model.bin"),
    "old": lambda t, folder: torch.save(t, folder / "pytorch_model.bin", _use_new_zipfile_serialization=False),
    "training": lambda tensors, folder: torch.save({"state_dict": tensors, "step": 7}, folder / "Last.PT"),
    "shards": as_shards,
}


@pytest.mark.parametrize("form", PICKLED)
def test_pickled_weights_give_the_same_folder(form, source, shared_result, tmp_path):
    (source / "model.safetensors").unlink()
    PICKLED[form](build().state_dict(), source)
    report = qtool.quantize(source, output=tmp_path / "out", **DATA_FREE)
    assert model_files(report.files) == model_files(
        json.loads((shared_result / "qtool-report.json").read_text())["files"]
    )


class Planted:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
@pytest.mark.parametrize("write", [torch.save, lambda content, path: path.write_bytes(pickle.dumps(content))])
def test_code_in_a_pickle_never_runs(write, tmp_path):
    write({"weight": Planted(tmp_path / "ran")}, tmp_path / "weights.pt")
    with pytest.raises(qtool.InputError, match="does not unpickle"):
        qtool.quantize(tmp_path / "weights.pt", output=tmp_path / "out", **DATA_FREE)
    assert [path.name for path in tmp_path.iterdir()] == ["weights.pt"]


def test_a_bare_pt_file_is_judged_by_its_weights(tmp_path):
    layer = torch.nn.Sequential(torch.nn.Linear(128, 64))
    torch.save(layer.state_dict(), tmp_path / "net.pt")
    report = qtool.quantize(tmp_path / "net.pt", "int8", tmp_path / "out")
    decoded = qtool.load(tmp_path / "out")["0"](torch.eye(128)) - layer[0].bias
    error = (decoded.T - layer[0].weight).norm() / layer[0].weight.norm()
    assert report.tensors[0].weight_error == pytest.approx(error.item(), rel=0.01)
    assert qtool.verify(tmp_path / "out").ok


def test_an_adapter_is_explained(tmp_path):
    (tmp_path / "lora").mkdir()
    (tmp_path / "lora" / "adapter_config.json").write_text("{}")
    torch.save({}, tmp_path / "lora" / "adapter_model.bin")
    with pytest.raises(qtool.InputError, match=r"cannot merge the adapter.*its kind is None"):
        qtool.quantize(tmp_path / "lora", output=tmp_path / "out")


def test_fp8_with_block_scales_is_dequantized_and_named_as_the_baseline(tmp_path):
    fp8, plain = (save(build(), tmp_path / name, torch.bfloat16) for name in ("fp8", "plain"))
    stored, floats = (load_file(folder / "model.safetensors") for folder in (fp8, plain))
    for name in [name for name in stored if name.endswith("proj.weight")]:
        rows, columns = stored[name].shape
        scales = (torch.rand(-(-rows // 128), columns // 128) + 1) / 1000
        spread = torch.kron(scales, torch.ones(128, 128))[:rows]
        stored[name], stored[f"{name}_scale_inv"] = (stored[name] / spread).to(torch.float8_e4m3fn), scales
        floats[name] = (stored[name].float() * spread).bfloat16()
    save_file(stored, fp8 / "model.safetensors")
    save_file(floats, plain / "model.safetensors")
    edit_config(fp8, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    found, expected = (qtool.quantize(f, "int4", tmp_path / f"{f.name}-out", **QUICK) for f in (fp8, plain))
    assert (model_files(found.files), found.evaluation) == (model_files(expected.files), expected.evaluation)
    assert {entry.name for entry in found.tensors} == set(stored)
    assert any("(FP8)" in note and "Rounding twice" in note for note in found.notes)
    assert all(check.status == "passed" for check in qtool.verify(found.output).checks)


@pytest.mark.parametrize("method", ["int4", "nf4", "fp8", "fp6"])
def test_qtools_own_output_is_refused(method, source_of, tmp_path):
    qtool.quantize(source_of(), method, tmp_path / "once", no_eval=True)
    with pytest.raises(qtool.InputError, match="already quantized"):
        qtool.quantize(tmp_path / "once", output=tmp_path / "twice", device="meta")


OWN_CODE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM

Path({marker!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_when_trusted(command, source, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    (source / "own.py").write_text(OWN_CODE.format(marker=str(tmp_path / "ran")))
    places = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    edit_config(source, model_type="own", architectures=["OwnForCausalLM"], auto_map=places)
    job = ["quantize", source, "--samples", 2, "--seq-len", 32, "--eval-samples", 2, "--json"]
    refused = command(*job)
    assert (refused.code, (tmp_path / "ran").exists()) == (2, False)
    assert "--trust-remote-code" in refused.err

    namespace = {}
    exec(command(*job, "--trust-remote-code").json["loading_code"], namespace)
    assert type(namespace["model"]).__name__ == "OwnForCausalLM"
    assert command("verify", "out").code == 1
    assert {check["status"] for check in command("verify", "out", "--trust-remote-code", "--json").json["checks"]} == {
        "passed"
    }


def test_a_bf16_model_with_activations_beyond_fp16_keeps_its_dtype(tmp_path):
    model = build(tie_word_embeddings=False)
    model.model.embed_tokens.weight.data[:, 3] = 2e5
    source = save(model, tmp_path / "source", torch.bfloat16)
    assert qtool.quantize(source, "awq", tmp_path / "out", samples=2, **QUICK).ok
    stock = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert stock.dtype == torch.bfloat16
    assert stock(token_ids()).logits.isfinite().all()
