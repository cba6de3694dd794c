"""The consumers' own code reads what qtool writes."""

import json
import subprocess
import sys
from pathlib import Path

import bitsandbytes.functional as bnb
import pytest
import torch
from compressed_tensors.compressors import PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationScheme
from safetensors.torch import load_file, save_file
from small_models import QUICK, SUPPORT, build, quick_windows, save, token_ids
from transformers import AutoModelForCausalLM

import qtool
from qtool.numeric.catalog import named_format
from qtool.numeric.format import Quantized
from qtool.outputs.awq_gemm import AwqGemm
from qtool.outputs.bitsandbytes import Bitsandbytes
from qtool.outputs.compressed_tensors.layout import CompressedTensors
from qtool.outputs.written import Written

MIXED = """
scheme: {type: int4, group_size: 32}
rules:
  - {match: down_proj, scheme: {type: fp8, granularity: channel}}
  - {match: layers.1.self_attn, scheme: {type: int8, granularity: channel}}
  - {match: layers.0.self_attn.o_proj, scheme: {type: int4, symmetric: true}}
skip: layers.1.mlp
"""
ODD_WIDTHS = """
scheme: {type: int3}
rules:
  - {match: down_proj, scheme: {type: int2}}
  - {match: o_proj, scheme: {type: int5}}
  - {match: up_proj, scheme: {type: int6}}
"""
METHODS = ["int4", "int8", "nf4", "nf4-double", "fp8", "fp8-channel", "fp8-block", "awq", "gptq"]
OTHERS = [
    "gemma2-awq",
    "phi3-awq",
    "opt-awq",
    "gpt_neox-awq",
    "gpt2-nf4",
    "bf16",
    "fp16",
    "mixed",
    "sharded",
    "untied",
    "odd_widths",
    "budget",
    "nearest",
    "compensated_nf4",
    "compensated_fp8",
]


@pytest.fixture(scope="module")
def scored(source_of, tmp_path_factory):
    """Each case's report, and its scores from one fresh process that never imports qtool."""
    root = tmp_path_factory.mktemp("stock")
    (root / "mixed.yaml").write_text(MIXED)
    (root / "odd.yaml").write_text(ODD_WIDTHS)
    untied = save(build(), root / "different-head")
    save_file(
        load_file(untied / "model.safetensors") | {"lm_head.weight": torch.randn(512, 128) / 20},
        untied / "model.safetensors",
    )
    jobs = {method: (source_of(), {"method": method}) for method in METHODS}
    jobs |= {name: (source_of(name.split("-")[0]), {"method": name.split("-")[1]}) for name in OTHERS if "-" in name}
    jobs |= {
        "bf16": (source_of("llama", torch.bfloat16), {}),
        "fp16": (source_of("llama", torch.float16), {}),
        "mixed": (source_of(), {"recipe": root / "mixed.yaml"}),
        "odd_widths": (source_of(), {"recipe": root / "odd.yaml"}),
        "budget": (source_of("qwen3"), {"max_size": "500kB"}),
        "nearest": (source_of(), {"rounding": "nearest"}),
        "compensated_nf4": (source_of("gpt2"), {"method": "nf4", "rounding": "compensated"}),
        "compensated_fp8": (source_of(), {"method": "fp8-block", "rounding": "compensated"}),
        "untied": (untied, {"method": "int4"}),
        "sharded": (save(build(), root / "shards", max_shard_size="300KB"), {"method": "int4"}),
    }
    reports = {}
    for name, (source, flags) in jobs.items():
        with pytest.MonkeyPatch.context() as patch:
            if name == "sharded":
                patch.setattr("qtool.storage.shards.SHARD_BYTES", 100_000)
            reports[name] = qtool.quantize(source, output=root / name, samples=4, **QUICK, **flags)
    job = {
        "windows": quick_windows(),
        "cases": {name: (str(source), str(root / name)) for name, (source, _) in jobs.items()},
    }
    program = [sys.executable, SUPPORT / "stock_scores.py"]
    output = subprocess.run(program, input=json.dumps(job), text=True, stdout=subprocess.PIPE, check=True).stdout
    return reports, json.loads(output.splitlines()[-1])


@pytest.mark.parametrize("case", METHODS + OTHERS)
@pytest.mark.mostly_slow
def test_transformers_gets_the_figures_of_the_report(case, scored):
    report, stock = scored[0][case], dict(scored[1][case])
    assert report.format != "qtool"
    assert stock.pop("faults") == []
    assert stock.pop("top1") == pytest.approx(report.evaluation.top1, abs=0.03)
    # bitsandbytes multiplies in bf16 on some CPUs. A token's KL in fp32 has noise of nearly 1e-6.
    share, margin = (0.08, 1e-4) if "nf4" in case else (0.01, 1e-6)
    for figure, value in stock.items():
        assert getattr(report.evaluation, figure) == pytest.approx(value, rel=share, abs=margin), figure
    files = list(Path(report.output).glob("*.safetensors"))
    assert (len(files) > 1) == (case == "sharded")
    assert sum(path.stat().st_size for path in files) == report.output_bytes


@pytest.mark.parametrize("case", METHODS + OTHERS)
@pytest.mark.mostly_slow
def test_each_folder_verifies(case, scored):
    verdict = qtool.verify(scored[0][case].output, device="cpu")
    assert [check for check in verdict.checks if check.status != "passed"] == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("method", ["nf4", "nf4-double"])
def test_nf4_equals_bitsandbytes_own_result(method, dtype, source_of, tmp_path):
    source = source_of("llama", dtype)
    report = qtool.quantize(source, method, tmp_path, no_eval=True, device="cpu")
    floats, ours = load_file(source / "model.safetensors"), load_file(tmp_path / "model.safetensors")
    names = [entry.name for entry in report.tensors if entry.quantized]
    assert len(names) == 14
    written = Written.open(tmp_path)
    for name in names:
        packed, state = bnb.quantize_4bit(floats[name], quant_type="nf4", compress_statistics=method != "nf4")
        assert torch.equal(ours[name], packed)
        for part, expected in state.as_dict(packed=True).items():
            assert ours[f"{name}.{part}"].numpy().tobytes().rstrip(b" ") == expected.numpy().tobytes().rstrip(b" ")
        torch.testing.assert_close(written.weights(name).to(dtype), bnb.dequantize_4bit(packed, state))


def test_compressed_tensors_unpacks_every_code_and_zero_point_of_twelve_rows():
    torch.manual_seed(0)
    codes, zeros = (torch.randint(16, (12, width), dtype=torch.uint8) for width in (64, 2))
    codes[:, :16], zeros[0], zeros[11] = torch.arange(16), 0, 15
    scales, format = torch.rand(12, 2), named_format("int4", group_size=32)
    parts = CompressedTensors().pack(Quantized(format, codes, {"scales": scales, "zeros": zeros}))
    weights = {"num_bits": 4, "symmetric": False, "strategy": "group", "group_size": 32}
    found = PackedQuantizationCompressor.decompress(parts, QuantizationScheme(targets=["Linear"], weights=weights))
    expected = (codes.float() - zeros.repeat_interleave(32, 1)) * scales.repeat_interleave(32, 1)
    assert torch.equal(found["weight"], expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_autoawq_unpacks_every_code_and_zero_point():
    from awq.utils.packing_utils import dequantize_gemm

    torch.manual_seed(0)
    codes, zeros = (torch.randint(16, (24, width), dtype=torch.uint8) for width in (64, 2))
    codes[:, :16], zeros[0], zeros[1] = torch.arange(16), 0, 15
    scales = torch.rand(24, 2).half()
    parts = AwqGemm().pack(Quantized(named_format("int4", group_size=32), codes, {"scales": scales, "zeros": zeros}))
    expected = (codes.half() - zeros.repeat_interleave(32, 1)) * scales.repeat_interleave(32, 1)
    assert torch.equal(dequantize_gemm(parts["qweight"], parts["qzeros"], parts["scales"], 4, 32).T, expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_autoawq_reads_the_weights_that_were_evaluated(source_of, tmp_path):
    from awq.utils.packing_utils import dequantize_gemm

    report = qtool.quantize(source_of(), "awq", tmp_path, format="awq", samples=4, **QUICK)
    tensors, written = load_file(tmp_path / "model.safetensors"), Written.open(tmp_path)
    assert report.evaluation.kl < 0.05
    assert len(written.packed) == 14
    for name in written.packed:
        parts = (tensors[name.replace(".weight", part)] for part in (".qweight", ".qzeros", ".scales"))
        assert torch.equal(dequantize_gemm(*parts, 4, 128).T, written.weights(name).half())


def test_gpt2_in_int4_needs_qtool_load_and_transformers_refuses_it(source_of, tmp_path):
    report = qtool.quantize(source_of("gpt2"), "int8", tmp_path, **QUICK)
    assert report.format == "qtool"
    assert any("qtool.load" in note for note in report.notes)
    expected = build("gpt2")(token_ids()).logits
    assert (qtool.load(tmp_path)(token_ids()).logits - expected).norm() < 0.01 * expected.norm()
    with pytest.raises(RuntimeError, match="mismatch"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize("stages", ["", "guide_windows: 4", "layers: [linear, head]"])
@pytest.mark.mostly_slow
def test_double_quantization_stores_the_scales_that_gptq_rounded_against(stages, source_of, tmp_path, monkeypatch):
    rounded, pack = [], Bitsandbytes.pack
    monkeypatch.setattr(Bitsandbytes, "pack", lambda self, q: rounded.append((q, pack(self, q))) or rounded[-1][1])
    monkeypatch.setattr("qtool.methods.gptq.head._BAND_WEIGHTS", 100 * 128)
    (tmp_path / "r.yaml").write_text(f"scheme: {{type: nf4, double_quant: true}}\nrounding: compensated\n{stages}")
    source = source_of(tie_word_embeddings=False)
    qtool.quantize(source, recipe=tmp_path / "r.yaml", output=tmp_path / "out", samples=16, seq_len=32, no_eval=True)
    assert len(rounded) >= 14
    for quantized, parts in rounded:
        state = bnb.QuantState.from_dict({name: part for name, part in parts.items() if name != "weight"}, "cpu")
        theirs = bnb.dequantize_blockwise(state.absmax, state.state2) + state.offset
        torch.testing.assert_close(quantized.grid["scales"].flatten(), theirs, rtol=1e-5, atol=1e-8)
