"""Sources whose config or names are not where the usual ones are, against transformers' reading of them."""

import json

import pytest
import torch
import transformers
from folders import edit_config, edit_json, failures, reseal
from laptop_models import with_an_mtp_layer
from safetensors.torch import load_file, save_file
from small_models import build, save, token_ids
from vision_models import save_with_its_processor, wrapped

import qtool
from qtool.storage.source import open_source


def into_the_text_config(config):
    config["text_config"]["quantization_config"] = config.pop("quantization_config")


@torch.no_grad()
def test_a_quantization_config_inside_the_text_config_is_read(tmp_path):
    source = save_with_its_processor(wrapped("gemma3"), tmp_path / "source")
    qtool.quantize(source, "int4", packed := tmp_path / "packed", format="compressed-tensors", no_eval=True)
    (packed / "qtool-report.json").unlink()
    expected = transformers.AutoModelForImageTextToText.from_pretrained(packed)(token_ids()).logits
    edit_json(packed / "config.json", into_the_text_config)
    torch.testing.assert_close(qtool.load(packed)(token_ids()).logits, expected, atol=1e-3, rtol=1e-3)
    qtool.quantize(packed, output=tmp_path / "out", gguf_type="F16", no_eval=True)
    assert "quantization_config" not in json.loads((tmp_path / "out/config.json").read_text())["text_config"]
    assert (qtool.load(tmp_path / "out")(token_ids()).logits - expected).norm() < 0.01 * expected.norm()


def test_an_fp8_block_size_is_read_from_the_text_config_and_never_guessed(tmp_path):
    """Two scales for 192 columns are blocks of 128, although 96 would divide them evenly."""
    source, name = save(build(intermediate_size=192), tmp_path / "source"), "model.layers.0.mlp.down_proj.weight"
    codes, scales = torch.randn(128, 192).to(torch.float8_e4m3fn), torch.tensor([[1.0, 4.0]])
    tensors = load_file(source / "model.safetensors") | {name: codes, f"{name}_scale_inv": scales}
    save_file(tensors, source / "model.safetensors")
    with pytest.raises(qtool.InputError, match="weight_block_size"):
        open_source(source)
    edit_config(source, text_config={"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}})
    expected = torch.cat([codes[:, :128].float(), 4 * codes[:, 128:].float()], 1)
    assert torch.equal(open_source(source).checkpoint.read(name).float(), expected)


def test_a_tower_that_was_saved_inside_the_language_model_is_kept(tmp_path):
    source = save_with_its_processor(wrapped("qwen3_5"), tmp_path / "source")
    qtool.quantize(source, "int4", tmp_path / "expected", format="gguf", no_eval=True)
    tensors = load_file(source / "model.safetensors")
    moved = {name.replace("model.visual.", "model.language_model.visual."): each for name, each in tensors.items()}
    assert moved.keys() != tensors.keys()
    save_file(moved, source / "model.safetensors", {"format": "pt"})
    qtool.quantize(source, "int4", tmp_path / "out", format="gguf", no_eval=True)
    for file in ("model.gguf", "mmproj-model-F16.gguf"):
        assert (tmp_path / "out" / file).read_bytes() == (tmp_path / "expected" / file).read_bytes()
    save_file({name: each for name, each in tensors.items() if "visual" not in name}, source / "model.safetensors")
    assert "this is a text model" in " ".join(qtool.quantize(source, "int4", device="meta", no_eval=True).notes)


@pytest.mark.parametrize("layout", ["gguf", "auto"])
def test_a_nan_in_an_mtp_layer_is_refused(layout, tmp_path):
    with_an_mtp_layer("qwen3.5", source := tmp_path / "source")
    qtool.quantize(source, "int4", sound := tmp_path / "sound", format=layout, no_eval=True)
    tensors = load_file(source / "model.safetensors")
    tensors["mtp.pre_fc_norm_hidden.weight"][3] = torch.nan
    tensors["mtp.fc.weight"][3, 3] = torch.nan
    held = load_file(source / "model.safetensors")["mtp.pre_fc_norm_hidden.weight"] + (layout == "gguf")
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    with pytest.raises(qtool.InputError, match="NaN"):
        qtool.quantize(source, "int4", tmp_path / "out", format=layout, no_eval=True)
    (file,) = sound.glob("model.*")
    file.write_bytes(file.read_bytes().replace(held.numpy().tobytes(), (held * torch.nan).numpy().tobytes()))
    reseal(sound)
    assert "NaN" in failures(qtool.verify(sound, quick=True))["finite"]


def test_other_libraries_models_are_named_with_what_qtool_can_do(command, tmp_path):
    folders = {
        "timm": {"config.json": {"architecture": "resnet18", "pretrained_cfg": {}}, "model.safetensors": None},
        "diffusers": {"config.json": {"_class_name": "UNet2DModel"}, "diffusion_pytorch_model.safetensors": None},
        "diffusers pipeline": {"model_index.json": {"_class_name": "DDPMPipeline"}},
    }
    for name, files in folders.items():
        (folder := tmp_path / name).mkdir()
        for file, content in files.items():
            if content:
                (folder / file).write_text(json.dumps(content))
            else:
                save_file({"fc.weight": torch.randn(64, 64)}, folder / file)
        refused = command("quantize", folder)
        assert refused.code == 2 and f"is a {name.split()[0]} model" in refused.err and "bare weights" in refused.err
    assert command("quantize", "timm/model.safetensors", "--method", "int4").code == 0


def test_a_bert_reranker_for_llama_cpp_is_refused_with_a_way_out(command, tmp_path):
    config = transformers.BertConfig(vocab_size=512, hidden_size=64, num_hidden_layers=1, num_attention_heads=2)
    source = save(transformers.BertForSequenceClassification(config), tmp_path / "source")
    refused = command("quantize", source, "--format", "gguf")
    assert refused.code == 2 and "is a reranker" in refused.err and "--format auto" in refused.err
    assert "bert," not in refused.err
