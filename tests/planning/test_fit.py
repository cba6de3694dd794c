"""The memory to run a result, against what the loaders allocate, and `--fit`."""

import re
import shlex
import shutil

import pytest
import torch
from hollow import hollow_checkpoint, hollow_gguf
from laptop_models import family_model
from llama_cpp import a_gpu_over_rpc, allocation, is_current, needs_llama_cpp
from real_shapes import SHAPES
from small_models import save
from transformers import BertConfig, BertModel

import qtool

QUICKLY = {"samples": 2, "seq_len": 32, "no_eval": True}
IN_EVERY_RUN = ("gemma3 1B", "qwen3 30B", "granite4 h-tiny")


def fit_of(source, **flags):
    return qtool.quantize(source, "int4", device="meta", no_eval=True, **flags).fit


def hollow_source(name, folder):
    """Keeps at most 12 blocks of a model whose blocks are alike, since the server fills its cache with zeros."""
    model_type, settings = SHAPES[name]
    blocks = {} if {"layer_types", "full_attn_idxs"} & settings.keys() else {"num_hidden_layers": 12}
    blocks = {key: min(count, settings[key]) for key, count in blocks.items()}
    return hollow_checkpoint(folder / "source", model_type, **settings | blocks)


def plan_and_flags(source, **flags):
    report = qtool.quantize(source, "int4", device="meta", no_eval=True, **flags)
    return report.fit, shlex.split(report.running_command)[3:]


def assert_just_above(planned, allocated):
    """The log rounds each buffer to 0.01 MiB."""
    assert allocated - 2**14 <= planned <= 1.08 * allocated


@needs_llama_cpp
@pytest.mark.parametrize(
    "name", [name if name in IN_EVERY_RUN else pytest.param(name, marks=pytest.mark.slow) for name in SHAPES]
)
def test_llama_cpp_allocates_each_part_or_a_little_less(name, tmp_path):
    source = hollow_source(name, tmp_path)
    file = hollow_gguf(source, tmp_path / "model.gguf", method="int4", gguf_type="Q4_K_M")
    for context, cache in ((3000, "f16"), (32768, "f16" if "deepseek" in name else "q4_0")):
        fit, flags = plan_and_flags(source, gguf_type="Q4_K_M", context=context, kv_cache=cache)
        found = allocation(file, flags)["CPU"]
        assert_just_above(fit.weights_bytes, found["weights"])
        assert_just_above(fit.cache_bytes, found["cache"])
        if is_current():
            assert_just_above(fit.overhead_bytes, found["buffers"])
            assert_just_above(fit.total_bytes, found.total())


@pytest.mark.skipif(not shutil.which("ggml-rpc-server"), reason="it needs the build of tests/llama-cpp")
@pytest.mark.parametrize(
    ("name", "gpu", "ram", "split"),
    [
        ("smollm2 135M", "1GB", "1GB", "-ngl all --fit"),
        ("smollm2 135M", "110MB", "1GB", r"-ngl \d+ --fit"),
        ("gemma3 1B", "600MB", "1GB", r"-ngl \d+ --fit"),
        ("gemma4 E2B", "1500MB", "4GB", "-ngl all --fit"),
        ("qwen3 30B", "1GB", "1GB", "-ngl all --n-cpu-moe"),
        ("granite4 h-tiny", "700MB", "400MB", "-ngl all --n-cpu-moe"),
        ("qwen3.5 35B", "900MB", "850MB", "-ngl all --n-cpu-moe"),
    ],
)
def test_llama_cpp_splits_a_model_as_planned(name, gpu, ram, split, tmp_path):
    source = hollow_source(name, tmp_path)
    job = {"fit": gpu, "ram": ram, "context": "8k"}
    file = hollow_gguf(source, tmp_path / "model.gguf", method="int4", **job)
    fit, flags = plan_and_flags(source, **job)
    with a_gpu_over_rpc() as device:
        found = allocation(file, [*device, *flags, "--load-mode", "none"])
    assert re.search(split, " ".join(flags))
    assert_just_above(fit.weights_bytes, found["RPC"]["weights"])
    assert_just_above(fit.cache_bytes, found["RPC"]["cache"])
    assert_just_above(fit.overhead_bytes, found["RPC"]["buffers"])
    assert_just_above(fit.total_bytes, found["RPC"].total())
    assert_just_above(fit.ram_bytes, found["CPU"].total())


@pytest.mark.parametrize("family", ["llama", "gemma4", "qwen3.5"])
def test_mlx_lm_s_cache_is_no_larger(family, tmp_path):
    mx = pytest.importorskip("mlx.core")
    from mlx_lm.models.cache import make_prompt_cache
    from mlx_lm.utils import load_model

    source = save(family_model(family), tmp_path / "source")
    fit = qtool.quantize(source, "int8", tmp_path / "out", format="mlx", context=256, no_eval=True).fit
    cache = make_prompt_cache(model := load_model(tmp_path / "out")[0])
    model(mx.zeros((1, 256), mx.int32), cache=cache)
    assert 1 <= fit.cache_bytes / sum(each.nbytes for each in cache) <= 1.02


@pytest.mark.parametrize(("cache", "head_size"), [("f16", 256), ("q8_0", 64)])
def test_mlx_lm_s_peak_is_no_higher_where_attention_is_unfused_as_on_this_cpu(cache, head_size, tmp_path):
    mx = pytest.importorskip("mlx.core")
    from mlx_lm.generate import generate_step
    from mlx_lm.utils import load_model

    source = save(
        family_model("llama", head_dim=head_size, max_position_embeddings=1024).bfloat16(), tmp_path / "source"
    )
    job = {"format": "mlx", "context": 1024, "kv_cache": cache, "no_eval": True}
    fit = qtool.quantize(source, "int4", tmp_path / "out", **job).fit
    before = mx.get_active_memory()
    model, _ = load_model(tmp_path / "out")
    flags = {"max_kv_size": 1024} if cache == "f16" else {"kv_bits": 8, "prefill_step_size": 128}
    mx.reset_peak_memory()
    list(generate_step(mx.zeros(1020, mx.int32), model, max_tokens=2, **flags))
    assert 1 <= fit.total_bytes / (mx.get_peak_memory() - before) <= 1.3


@torch.no_grad()
def test_transformers_keeps_that_cache_and_an_fp8_one_takes_half_of_vllm_s(source_of):
    model = family_model("llama")
    cache = model(torch.zeros(1, 100, dtype=torch.long), use_cache=True).past_key_values
    held = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    assert fit_of(source_of(), format="qtool", context=100).cache_bytes == held
    plain, narrow = fit_of(source_of(), context=1024), fit_of(source_of(), context=1024, kv_cache="fp8")
    assert (plain.loader, plain.cache_bytes) == ("vllm", 2 * narrow.cache_bytes)
    # vLLM caches the same values in 16 bits, and holds a page back. `tests/consumers` asks vLLM itself.
    assert 1024 < plain.cache_bytes / (held / 100 / 2) <= 1024 + 64


@pytest.mark.parametrize(
    ("layout", "flag"), [("gguf", "-c 2048"), ("mlx", "--max-kv-size 2048"), ("auto", "--max-model-len 2048")]
)
def test_the_result_fills_the_memory_and_its_card_carries_the_context(layout, flag, source_of, tmp_path):
    source = source_of(dtype=torch.bfloat16)
    at_4_bits = fit_of(source, format=layout, context="2k")
    memory = at_4_bits.total_bytes + at_4_bits.reserve_bytes + at_4_bits.weights_bytes // 5
    report = qtool.quantize(
        source, "int4", tmp_path, format=layout, fit=memory, context="2K", kv_cache="f16", **QUICKLY
    )
    assert memory - at_4_bits.weights_bytes // 10 < report.fit.total_bytes + report.fit.reserve_bytes <= memory
    assert report.fit.weights_bytes == sum(file.stat().st_size for file in tmp_path.glob("model*"))
    assert flag in report.runs_on[report.fit.loader].command and flag in (tmp_path / "README.md").read_text()
    if layout == "auto":
        assert {entry.scheme[:4] for entry in report.tensors if entry.quantized} == {"int4", "int8"}


def test_where_nothing_fits_the_refusal_gives_the_longest_context_and_the_least_memory(command, tmp_path):
    source = hollow_checkpoint(tmp_path / "source", SHAPES["smollm2 135M"][0], **SHAPES["smollm2 135M"][1])

    def plan(memory, context):
        flags = ["--method", "int4", "--format", "gguf", "--no-eval", "--device", "meta", "--kv-cache", "f16"]
        return command("plan", source, *flags, "--fit", memory, "--context", context)

    refused = plan("500MB", "32k")
    memory, context = map(int, re.search(r"--fit (\d+)MB.*--context (\d+)", " ".join(refused.err.split())).groups())
    assert (refused.code, plan(f"{memory}MB", "32k").code, plan(f"{memory - 1}MB", "32k").code) == (2, 0, 2)
    assert (plan("500MB", context).code, plan("500MB", context + 256).code) == (0, 2)
    assert "No context is short enough" in " ".join(plan("50MB", "32k").err.split())


def test_a_mixture_s_plan_gives_the_experts_share_and_their_command(tmp_path):
    model = family_model("qwen3_moe")
    fit = fit_of(save(model, tmp_path / "source"), gguf_type="F16")
    assert fit.experts_bytes == 2 * sum(each.numel() for name, each in model.named_parameters() if ".experts." in name)
    assert fit.experts_on_cpu_command.endswith("model.gguf --cpu-moe")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"bits": 4, "fit": "8GB"}, "not both"),
        ({"context": "lots"}, "context"),
        ({"context": 0}, "context"),
        ({"ram": "8GB"}, "needs --fit"),
        ({"ram": "8GB", "fit": "8GB", "format": "mlx"}, "--format gguf"),
        ({"ram": "1MB", "fit": "1MB", "context": "1m"}, r"--fit \d+MB --ram \d+MB"),
    ],
)
def test_bad_flags_are_refused(flags, message, source_of):
    with pytest.raises(qtool.InputError, match=message):
        fit_of(source_of(), **flags)


def test_an_encoder_has_no_figure_and_takes_no_context(tmp_path):
    config = BertConfig(vocab_size=512, hidden_size=128, num_hidden_layers=1, num_attention_heads=4)
    source = save(BertModel(config), tmp_path / "source")
    assert fit_of(source) is None
    with pytest.raises(qtool.InputError, match="continue text"):
        fit_of(source, context=512)


@pytest.mark.parametrize("size", ["100MB,banana", "8,5GB", "8", "8GB 4GB", "8 gigs"])
@pytest.mark.parametrize("flag", ["--fit", "--max-size", "--shard-size"])
def test_a_size_is_read_whole_or_refused_with_an_example(flag, size, command, source_of):
    refused = command("plan", source_of(), flag, size)
    assert refused.code == 2 and size in refused.err and "8.5GB" in refused.err


def test_a_context_beyond_the_model_s_limit_is_never_suggested(tmp_path):
    source = hollow_checkpoint(tmp_path / "source", "llama", num_hidden_layers=8, max_position_embeddings=8192)
    with pytest.raises(qtool.InputError, match=r"--context 8192. The model takes at most 8192 tokens"):
        fit_of(source, fit="2.6GB", context="16k", format="gguf", kv_cache="f16")


def test_a_budget_for_a_model_that_continues_no_text_is_refused(command, tmp_path):
    config = BertConfig(vocab_size=512, hidden_size=64, num_hidden_layers=1, num_attention_heads=2)
    source = save(BertModel(config), tmp_path / "source")
    for budget in (["--bits", 5], ["--max-size", "1MB"], ["--fit", "1GB"]):
        refused = command("quantize", source, *budget)
        assert refused.code == 2 and "language models that continue text" in refused.err
