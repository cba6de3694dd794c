"""GGUF files, run by llama.cpp itself."""

import json
import shutil
import subprocess

import gguf
import numpy as np
import pytest
import torch
import transformers
from small_models import DENSE, build, save, tokenizer
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import qtool
from qtool.inputs.text import builtin_text
from qtool.outputs.gguf.vocabulary import LLAMA3_SPLIT, QWEN2_SPLIT, TEKKEN_SPLIT

pytestmark = pytest.mark.skipif(not shutil.which("llama-debug"), reason="llama.cpp is not on the PATH")

PROMPT = builtin_text("evaluation")[:200].strip()
TEXT = builtin_text("evaluation")[:6000] + "It's 1234567 o'CLOCK:  naïve\ttabs\n\n\n 日本語 🙂 camelCase a/b//\n end"
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}


def run(*command):
    done = subprocess.run([str(word) for word in command], capture_output=True, errors="replace", timeout=120)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


def last_logits(folder, tmp_path):
    place = tmp_path / "logits"
    flags = ["--save-logits", "--logits-output-dir", place, "--tensor-filter", "none", "--threads", 1]
    run("llama-debug", "--model", folder / "model.gguf", "--prompt", PROMPT, *flags)
    return torch.from_numpy(np.fromfile(place / "llamacpp-model.bin", np.float32))


@pytest.mark.parametrize(
    ("model_type", "changes", "kind"),
    [
        ("llama", {}, "Q8_0"),
        ("llama", {"hidden_size": 256, "tie_word_embeddings": False}, "Q4_K"),
        ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e4, **LLAMA3}}, "Q4_0"),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}, "Q4_1"),
        ("mistral", DENSE | {"head_dim": 64}, "Q4_0"),
        ("qwen2", DENSE, "Q4_0"),
        ("qwen3", {"head_dim": 64, "rope_parameters": YARN}, "Q4_0"),
    ],
)
@torch.no_grad()
def test_llama_cpp_computes_the_model_that_was_evaluated(model_type, changes, kind, tmp_path):
    model = build(model_type, **changes)
    for name, parameter in model.named_parameters():  # so that attention, and with it the order of rows, matters
        parameter.mul_(4 if ".self_attn." in name and "norm" not in name else 1)
    qtool.quantize(save(model, tmp_path / "source"), "int4", tmp_path / "out", gguf_type=kind, no_eval=True)
    ids = tokenizer()(PROMPT, return_tensors="pt").input_ids
    expected = (model if kind == "Q8_0" else qtool.load(tmp_path / "out"))(ids).logits[0, -1]
    assert (last_logits(tmp_path / "out", tmp_path) - expected).norm() < 0.04 * expected.norm()


def byte_level(*splits, ignore_merges=False):
    bpe = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    in_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not any(isinstance(s, str) for s in splits))
    steps = [pre_tokenizers.Split(Regex(split), "isolated") if isinstance(split, str) else split for split in splits]
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.Sequence([*steps, in_bytes]), decoders.ByteLevel()
    return trained(bpe, special_tokens=["<s>"], initial_alphabet=pre_tokenizers.ByteLevel.alphabet())


def sentencepiece():
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.Metaspace()
    pieces = ["<s>", "<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = json.loads(trained(bpe, special_tokens=pieces, limit_alphabet=60).to_str())["model"]
    bpe = Tokenizer(models.BPE(model["vocab"], [tuple(pair) for pair in model["merges"]], byte_fallback=True))
    bpe.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    bpe.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return bpe


def trained(bpe, **settings):
    trainer = trainers.BpeTrainer(vocab_size=500, show_progress=False, **settings)
    bpe.train_from_iterator([builtin_text("calibration")[:20_000], TEXT[-80:] * 50], trainer)
    return bpe


@pytest.mark.parametrize(
    "make",
    [
        byte_level,
        lambda: byte_level(pre_tokenizers.Digits(individual_digits=True)),
        lambda: byte_level(LLAMA3_SPLIT, ignore_merges=True),
        lambda: byte_level(LLAMA3_SPLIT),
        lambda: byte_level(QWEN2_SPLIT),
        lambda: byte_level(TEKKEN_SPLIT, ignore_merges=True),
        sentencepiece,
    ],
    ids=["gpt-2", "smollm", "llama-bpe", "smaug-bpe", "qwen2", "tekken", "sentencepiece"],
)
def test_llama_cpp_tokenizes_as_the_source_does(make, source, tmp_path):
    own = transformers.TokenizersBackend(tokenizer_object=make(), bos_token="<s>", eos_token="<s>")
    own.save_pretrained(source)
    qtool.quantize(source, "int8", tmp_path / "out", format="gguf", no_eval=True)
    (tmp_path / "text").write_text(TEXT, encoding="utf-8")
    said = run("llama-tokenize", "-m", tmp_path / "out/model.gguf", "-f", tmp_path / "text", "--ids", "--no-escape")
    assert json.loads(said) == own(TEXT).input_ids
    fields = gguf.GGUFReader(tmp_path / "out/model.gguf").fields
    assert fields["tokenizer.chat_template"].contents() == tokenizer().chat_template


@pytest.mark.parametrize(("kind", "tied"), [("Q4_K_M", True), ("Q4_0", False), ("Q4_1", True)])
def test_the_mix_is_llama_quantize_s_and_the_error_no_greater(kind, tied, source_of, tmp_path):
    source = source_of(hidden_size=256, num_hidden_layers=9, tie_word_embeddings=tied)
    qtool.quantize(source, "int8", tmp_path / "fine", format="gguf", no_eval=True)
    qtool.quantize(source, "int4", tmp_path / "ours", gguf_type=kind, no_eval=True)
    run("llama-quantize", "--allow-requantize", tmp_path / "fine/model.gguf", tmp_path / "theirs.gguf", kind, 1)
    fine, ours, theirs = (
        {tensor.name: tensor for tensor in gguf.GGUFReader(tmp_path / file).tensors}
        for file in ("fine/model.gguf", "ours/model.gguf", "theirs.gguf")
    )
    assert {name: t.tensor_type for name, t in ours.items()} == {name: t.tensor_type for name, t in theirs.items()}

    def error(tensors):
        pairs = ((gguf.dequantize(t.data, t.tensor_type) for t in (tensors[name], fine[name])) for name in fine)
        return sum(np.square(found - expected).sum() for found, expected in pairs)

    assert error(ours) <= error(theirs)
