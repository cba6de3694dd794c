"""Quantized sources, each written and decoded by its own library."""

import pytest
import torch
import transformers
from folders import edit_config
from safetensors.torch import load_file, save_file
from small_models import QUICK, build, save, weight_bytes
from tiny_configs import tiny_model

import qtool
from qtool.storage.source import open_source

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def assert_reads_as(folder, expected, tolerance=0.006):
    """bf16 holds a decoded weight to 0.4%."""
    checkpoint = open_source(folder).checkpoint
    assert expected
    for name, weight in expected.items():
        assert (checkpoint.read(name).float() - weight.float()).norm() <= tolerance * weight.float().norm(), name
    report = qtool.quantize(folder, "int8", folder.with_name("out"), **QUICK)
    assert report.ok and any("Rounding twice" in note for note in report.notes)


def rewritten(folder, change, **config):
    tensors = load_file(folder / "model.safetensors")
    expected = {}
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        parts, expected[name] = change(tensors.pop(name))
        tensors |= {name.removesuffix("weight") + part: tensor.contiguous() for part, tensor in parts.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_config(folder, quantization_config=config)
    return expected


TENSOR = {"num_bits": 8, "type": "float", "strategy": "tensor"}
ASYMMETRIC = {"num_bits": 4, "symmetric": False, "strategy": "group", "group_size": 32}


@pytest.mark.parametrize(
    "scheme",
    ["MXFP8", "MXFP4", "NVFP4A16", "FP8_DYNAMIC", "FP8_BLOCK", "W8A8", "W4A16", "W8A16", TENSOR, ASYMMETRIC],
    ids=str,
)
@pytest.mark.mostly_slow
def test_compressed_tensors(scheme, tmp_path):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model, folder = build(num_key_value_heads=4).bfloat16(), save(build(), tmp_path / "source")
    group = (
        preset_name_to_scheme(scheme, ["Linear"])
        if isinstance(scheme, str)
        else {"targets": ["Linear"], "weights": scheme}
    )
    apply_quantization_config(model, QuantizationConfig(config_groups={"all": group}, ignore=["lm_head"]))
    layers = {name: module for name, module in model.named_modules() if hasattr(module, "weight_scale")}
    originals = {name: module.weight.data.clone() for name, module in layers.items()}
    for module in layers.values():
        rows, columns = (*module.weight_scale.shape, 1)[:2]
        tiles = module.weight.data.view(rows, module.weight.shape[0] // rows, columns, -1)
        low, high = (ends.view(module.weight_scale.shape) for ends in (tiles.amin((1, 3)), tiles.amax((1, 3))))
        overall = None
        if hasattr(module, "weight_global_scale"):
            overall = module.weight_global_scale.data = generate_gparam(low.min(), high.max())
        module.weight_scale.data, zeros = calculate_qparams(low, high, module.quantization_scheme.weights, overall)
        if hasattr(module, "weight_zero_point"):
            module.weight_zero_point.data = zeros
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    for name, module in layers.items():
        assert 0 < (module.weight - originals[name]).norm() < 0.2 * originals[name].norm()
    assert_reads_as(folder, {f"{name}.weight": module.weight.data for name, module in layers.items()})


def test_autoawq(source):
    from awq.modules.linear import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    def pack(weight):
        layer = torch.nn.Linear(*weight.shape[::-1], bias=False)
        layer.weight.data = weight
        low, high = weight.unflatten(1, (-1, 64)).aminmax(dim=-1)
        scales = ((high - low) / 13).half()
        packed = WQLinear_GEMM.from_linear(layer, 4, 64, scales=scales.T, zeros=(1 - low / scales).round().T)
        parts = {key: getattr(packed, key) for key in ("qweight", "qzeros", "scales")}
        return parts, dequantize_gemm(*parts.values(), 4, 64).T

    assert_reads_as(source, rewritten(source, pack, quant_method="awq", bits=4, group_size=64, version="GEMM"))


@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_gptqmodel(bits, version, source):
    pytest.importorskip("gptqmodel", reason="it is heavy, and is installed by hand for this test")
    from gptqmodel.nn_modules.qlinear import torch as kernels
    from gptqmodel.quantization import QuantizeConfig
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    def pack(weight):
        rows, columns = weight.shape
        layer, groups = torch.nn.Linear(columns, rows, bias=False), (torch.randperm(columns) // 32).int()
        zeros, scales = (
            torch.randint(2**bits, (rows, columns // 32)).float(),
            (torch.rand(rows, columns // 32) + 1) / 2 ** (bits + 5),
        )
        layer.weight.data = (torch.randint(2**bits, weight.shape) - zeros[:, groups]) * scales[:, groups]
        packed = kernels.TorchLinear(
            bits=bits, group_size=32, sym=False, desc_act=True, in_features=columns, out_features=rows
        )
        packed.pack_block(layer, scales, zeros, groups)
        if version == "gptq":
            convert_gptq_v2_to_v1_format_module(packed, QuantizeConfig(bits=bits))
        return {key: getattr(packed, key) for key in ("qweight", "qzeros", "scales", "g_idx")}, layer.weight.data

    assert_reads_as(source, rewritten(source, pack, quant_method="gptq", bits=bits, checkpoint_format=version))


@pytest.mark.parametrize(
    "settings",
    [
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
        {"load_in_4bit": True, "bnb_4bit_quant_storage": torch.bfloat16},
        {"load_in_8bit": True},
    ],
    ids=["nf4", "fp4", "int8"],
)
@pytest.mark.mostly_slow
def test_bitsandbytes(settings, source):
    from bitsandbytes.functional import dequantize_4bit, int8_vectorwise_dequant

    config = transformers.BitsAndBytesConfig(**settings)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, quantization_config=config, device_map="cpu")
    expected = {
        name: dequantize_4bit(p.data, p.quant_state) if config.load_in_4bit else int8_vectorwise_dequant(p.data, p.SCB)
        for name, p in model.named_parameters()
        if name.endswith("proj.weight")
    }
    folder = save(build(), source.with_name("packed"))
    model.save_pretrained(folder)
    assert_reads_as(folder, expected)


def test_gpt_oss_as_it_is_published(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    folder, expected = save(tiny_model("gpt_oss"), tmp_path / "source"), {}
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = tensors[f"{name}_scales"] = torch.randint(118, 121, blocks.shape[:3], dtype=torch.uint8)
        expected[name] = convert_moe_packed_tensors(blocks, scales)
    save_file(tensors, folder / "model.safetensors")
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    assert_reads_as(folder, expected)
    assert torch.equal(open_source(folder).checkpoint.read(name, 1), expected[name][1].float())


def as_fp8(**extra):
    return lambda weight: ({"weight": (weight * 100).to(torch.float8_e4m3fn), **extra}, weight)


@pytest.mark.parametrize(
    ("change", "config", "message"),
    [
        (as_fp8(), {"quant_method": "hqq"}, "does not decode \\(hqq"),
        (as_fp8(scale_weight=torch.ones(1)), {}, "no scales by a name"),
        (as_fp8(weight_scale=torch.ones(1), smoothing=torch.ones(1)), {"quant_method": "fp8"}, "what .*smoothing does"),
        (as_fp8(weight_scale=torch.ones(1).int()), {"quant_method": "fp8"}, "scales of"),
        (
            as_fp8(weight_scale=torch.ones(1)),
            {"quant_method": "compressed-tensors", "transform_config": {"a": 1}},
            "transform",
        ),
        (as_fp8(), {"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
    ],
)
def test_a_scheme_that_is_not_known_exactly_is_refused(change, config, message, source, tmp_path):
    rewritten(source, lambda weight: ({k: v.clone() for k, v in change(weight)[0].items()}, weight), **config)
    with pytest.raises(qtool.InputError, match=message):
        qtool.quantize(source, "int4", tmp_path / "out", device="meta")


def test_the_prefix_of_torch_compile_is_dropped(source, shared_result, tmp_path):
    tensors = load_file(source / "model.safetensors")
    save_file({f"_orig_mod.{name}": tensor for name, tensor in tensors.items()}, source / "model.safetensors")
    assert "_orig_mod." in "".join(qtool.quantize(source, "int4", tmp_path / "out", no_eval=True).notes)
    assert weight_bytes(tmp_path / "out") == weight_bytes(shared_result)


def test_a_float_model_that_is_near_chance_is_warned_of(result):
    assert "near chance" in qtool.Report.model_validate_json((result / "qtool-report.json").read_text()).notes[0]


def test_a_sentencepiece_tokenizer_names_what_to_install(source, tmp_path, monkeypatch):
    (source / "tokenizer.json").rename(source / "tokenizer.model")
    monkeypatch.setattr("qtool.model.tokenizer.find_spec", lambda name: None)
    with pytest.raises(qtool.InputError, match="pip install sentencepiece"):
        qtool.quantize(source, "int4", tmp_path / "out", device="meta")
