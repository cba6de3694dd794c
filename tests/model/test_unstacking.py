import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from small_models import QUICK, save, token_ids
from sweep import close
from tiny_configs import tiny_model
from transformers import AutoModelForCausalLM

import qtool


@pytest.mark.parametrize("family", ["dbrx", "jetmoe", "llama4_text"])
@torch.no_grad()
def test_experts_that_a_family_keeps_in_its_own_way_are_quantized(family, tmp_path):
    model = tiny_model(family)
    report = qtool.quantize(save(model, tmp_path / "source"), "int8", tmp_path / "out", no_eval=True)
    assert report.output_bytes < 0.5 * report.source_bytes
    expected = model(token_ids(), use_cache=False).logits
    assert (
        qtool.load(tmp_path / "out")(token_ids(), use_cache=False).logits - expected
    ).norm() < 0.02 * expected.norm()


@torch.no_grad()
def test_a_folder_that_has_its_experts_as_float_stacks_opens(tmp_path):
    """As qtool 0.2 wrote DBRX."""
    source, out = save(tiny_model("dbrx"), tmp_path / "source"), tmp_path / "out"
    qtool.quantize(source, "int8", out, no_eval=True, skip=["experts"], format="qtool")
    floats = load_file(source / "model.safetensors")
    packed = {name: t for name, t in floats.items() if not name.endswith("Wqkv.weight")}
    for name in floats.keys() - packed.keys():
        scales = floats[name].abs().amax(1, keepdim=True) / 448
        packed |= {name: (floats[name] / scales).to(torch.float8_e4m3fn), f"{name}_scale": scales}
    save_file(packed, out / "model.safetensors", {"format": "pt"})
    group = {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8, "strategy": "channel"}}
    scheme = {"quant_method": "compressed-tensors", "format": "float-quantized", "quantization_status": "compressed"}
    scheme |= {"config_groups": {"all": group}, "ignore": ["lm_head", "re:.*out_proj", "re:.*router.layer"]}
    (out / "config.json").write_text(
        json.dumps(json.loads((out / "config.json").read_text()) | {"quantization_config": scheme})
    )
    (out / "qtool-report.json").unlink()
    assert close(qtool.load(out)(token_ids()).logits, AutoModelForCausalLM.from_pretrained(out)(token_ids()).logits)
    assert qtool.verify(out, against=source, **QUICK).ok
