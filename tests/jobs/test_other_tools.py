"""`verify --against` and `compare`, on folders that the other tools' own code wrote."""

import json
import shutil

import pytest
import torch
import transformers
from folders import LAYER, edit_json, failures
from safetensors.torch import load_file, save_file
from small_models import QUICK, build, quick_windows

import qtool


def by_compressed_tensors(model, source, folder):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    weights = {"num_bits": 4, "type": "int", "symmetric": False, "strategy": "group", "group_size": 64}
    groups = {"all": {"targets": ["Linear"], "weights": weights}}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head", r"re:.*0\.mlp\..*"]))
    for module in (module for module in model.modules() if hasattr(module, "weight_scale")):
        low, high = module.weight.data.unflatten(1, (-1, 64)).aminmax(dim=-1)
        scale, zero = calculate_qparams(low, high, module.quantization_scheme.weights)
        module.weight_scale.data, module.weight_zero_point.data = scale, zero
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def by_autoawq(model, source, folder):
    from awq.modules.linear import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    tensors = load_file(source / "model.safetensors")
    for name, layer in model.model.named_modules(prefix="model"):
        if isinstance(layer, torch.nn.Linear):
            low, high = layer.weight.data.unflatten(1, (-1, 64)).aminmax(dim=-1)
            scales = ((high - low) / 13).half()
            packed = WQLinear_GEMM.from_linear(layer, 4, 64, scales=scales.T, zeros=(1 - low / scales).round().T)
            del tensors[f"{name}.weight"]
            tensors |= {f"{name}.{key}": getattr(packed, key).contiguous() for key in ("qweight", "qzeros", "scales")}
            layer.weight.data = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, 64).T.float()
    settings = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM", "modules_to_not_convert": None}
    model.config.quantization_config = settings
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return model


def by_bitsandbytes(model, source, folder):
    from bitsandbytes.functional import dequantize_4bit

    settings = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True)
    packed = transformers.AutoModelForCausalLM.from_pretrained(source, quantization_config=settings, device_map="cpu")
    packed.save_pretrained(folder)
    for name, weight in packed.named_parameters():
        if hasattr(weight, "quant_state"):
            model.get_parameter(name).data = dequantize_4bit(weight.data, weight.quant_state)
    return model


@pytest.fixture(scope="module")
def theirs(source_of, tmp_path_factory):
    folder = tmp_path_factory.mktemp("theirs")
    by_compressed_tensors(build(), source_of(), folder)
    return folder


@pytest.mark.parametrize("make", [by_compressed_tensors, by_autoawq, by_bitsandbytes])
@torch.no_grad()
@pytest.mark.mostly_slow
def test_the_kl_is_that_of_the_tool_s_own_model(make, source_of, tmp_path):
    model = make(build(), source_of(), tmp_path)
    ids = torch.tensor(quick_windows())
    p, q = (each(ids).logits[:, :-1].log_softmax(-1) for each in (build(), model))
    verdict = qtool.verify(tmp_path, against=source_of(), **QUICK)
    assert failures(verdict) == {}
    assert verdict.evaluation.kl == pytest.approx(float((p.exp() * (p - q)).sum(-1).mean()), rel=0.02)


def changed(folder, tmp_path, tensors=lambda _: None, settings=lambda _: None):
    folder = shutil.copytree(folder, tmp_path / "changed")
    content = load_file(folder / "model.safetensors")
    tensors(content)
    save_file(content, folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", lambda config: settings(config["quantization_config"]))
    return folder


def test_zero_points_that_are_one_off_are_found(theirs, source_of, tmp_path):
    folder = changed(theirs, tmp_path, lambda tensors: tensors[f"{LAYER}.weight_zero_point"].add_(0x11111111))
    found = failures(qtool.verify(folder, against=source_of(), **QUICK))["layers"]
    assert (found.count("model.layers"), LAYER in found) == (1, True)


def group(settings):
    return next(iter(settings["config_groups"].values()))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"settings": lambda s: group(s).update(input_activations={"num_bits": 8, "dynamic": True})}, "activations"),
        ({"settings": lambda s: group(s)["weights"].update(actorder="group")}, "g_idx"),
        ({"settings": lambda s: s.update(kv_cache_scheme={"num_bits": 8})}, "kv_cache_scheme"),
        ({"settings": lambda s: s.update(quant_method="hqq")}, "not quantized in a layout"),
        ({"tensors": lambda t: t.update({f"{LAYER}.input_scale": torch.ones(1)})}, "input_scale"),
    ],
)
def test_what_cannot_be_reproduced_never_passes(change, cause, theirs, source_of, tmp_path):
    verdict = qtool.verify(changed(theirs, tmp_path, **change), against=source_of(), **QUICK)
    assert cause in "".join(failures(verdict).values())


def test_another_tool_s_folder_never_passes_unevaluated(theirs, source_of):
    assert "--against" in failures(qtool.verify(theirs))["report"]
    assert "--quick" in failures(qtool.verify(theirs, against=source_of(), quick=True))["evaluation"]


def test_compare_ranks_on_the_same_windows(theirs, result, source_of, command, tmp_path):
    qtool.quantize(source_of(), "int8", "fine", no_eval=True)
    broken = shutil.copytree(result, tmp_path / "broken")
    (broken / "config.json").write_text("{}")
    done = command("compare", result, "broken", theirs, "fine", "--seq-len", 32, "--eval-samples", 4, "--json")
    ranked = {entry["folder"]: entry for entry in done.json["folders"]}
    assert (done.code, next(iter(ranked)), "config.json has changed" in ranked.pop("broken")["error"]) == (
        1,
        "fine",
        True,
    )
    assert [entry["kl"] for entry in ranked.values()] == sorted(entry["kl"] for entry in ranked.values())
    reported = json.loads((result / "qtool-report.json").read_text())["evaluation"]["kl"]
    assert ranked[str(result)]["kl"] == pytest.approx(reported, rel=1e-3)
    assert [ranked[str(name)]["best_for_size"] for name in ("fine", result, theirs)] == [True, True, False]
    assert "--against" in command("compare", theirs).err
