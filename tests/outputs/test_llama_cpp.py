"""GGUF files, run by llama.cpp itself."""

import json
import re
from functools import partial

import gguf
import numpy as np
import pytest
import torch
import transformers
from folders import edit_json, failures
from laptop_models import FAMILIES, THETA, YARN, family_model
from llama_cpp import PROMPT, decoded_logits, distance, embeddings, last_logits, needs_llama_cpp, run, start_up_log
from small_models import QUICK, save, tokenizer
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

import qtool
from qtool.inputs.builtin import builtin_text
from qtool.jobs.verify.reference import Reference
from qtool.model.streaming.whole import whole_model
from qtool.outputs.gguf.mix_names import MAIN_TYPES
from qtool.outputs.gguf.vocabulary import (
    DEEPSEEK_SPLITS,
    GPT4O_SPLIT,
    LLAMA3_SPLIT,
    QWEN2_SPLIT,
    QWEN35_SPLIT,
    TEKKEN_SPLIT,
)
from qtool.storage.source import open_source

pytestmark = needs_llama_cpp

slow = partial(pytest.param, marks=pytest.mark.slow)
TEXT = builtin_text("evaluation")[:6000] + "It's 1234567 o'CLOCK:  naïve\ttabs\n\n\n 日本語 🙂 camelCase a/b//\n end"


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.mostly_slow
def test_llama_cpp_gives_the_source_s_logits_and_those_that_qtool_evaluates(family, tmp_path):
    model, out = family_model(family), tmp_path / "out"
    report = qtool.quantize(save(model, tmp_path / "source"), "int4", out, gguf_type="F16,Q5_K_S", no_eval=True)
    floats = last_logits(out / report.variants[0].files[0], tmp_path, context=256)
    rounded = decoded_logits(out / report.variants[1].files[0], tmp_path, context=256)
    assert distance(floats, model) < 0.004
    assert distance(floats, qtool.load(out)) < 0.004
    assert distance(rounded, qtool.load(out, gguf_type="Q5_K_S")) < 0.004
    assert failures(qtool.verify(out, quick=True)) == {}  # which loads it in transformers, where `runs_on` says so


@pytest.mark.parametrize("rotary", [YARN | {"attention_factor": 1.5}, THETA | {"rope_type": "linear", "factor": 4.0}])
def test_llama_cpp_follows_the_rotary_settings_across_splits(rotary, tmp_path):
    model = family_model("llama", rope_parameters=rotary)
    source, out = save(model, tmp_path / "source"), tmp_path / "out"
    report = qtool.quantize(source, output=out, gguf_type="f16", shard_size="300kB", no_eval=True)
    assert report.running_command.endswith("model-00001-of-00003.gguf")
    assert distance(last_logits(out / "model-00001-of-00003.gguf", tmp_path), model) < 0.004


@pytest.mark.parametrize(
    ("family", "wrapper", "vision"),
    [
        ("gemma3", "gemma3", {"image_size": 28, "patch_size": 14}),
        slow("mistral", "mistral3", {"model_type": "pixtral", "head_dim": 16}),
        slow("llama", "llava", {"model_type": "clip_vision_model"}),
        slow("llama", "smolvlm", {}),
        slow("llama", "idefics3", {}),
        slow("lfm2", "lfm2_vl", {}),
        ("qwen3.5", "qwen3_5", {"depth": 1, "num_heads": 2, "out_hidden_size": 128}),
        slow("qwen3.5_moe", "qwen3_5_moe", {"depth": 1, "num_heads": 2, "out_hidden_size": 128}),
    ],
)
@pytest.mark.mostly_slow
def test_a_vision_language_model_gives_its_text_part(family, wrapper, vision, tmp_path):
    text = family_model(family)
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2} | vision
    config = transformers.AutoConfig.for_model(
        wrapper, text_config=text.config.to_dict(), vision_config=vision, pad_token_id=None, mm_tokens_per_image=4
    )
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    model.get_decoder().load_state_dict(text.model.state_dict())
    report = qtool.quantize(save(model, tmp_path / "source"), output=tmp_path / "out", gguf_type="F16", **QUICK)
    assert report.evaluation.grade == "lossless"
    assert ("cannot see images" in " ".join(report.notes)) != ("--mmproj" in report.running_command)
    assert distance(last_logits(tmp_path / "out/model.gguf", tmp_path), model) < 0.004
    assert qtool.verify(tmp_path / "out", quick=True).ok


@pytest.mark.parametrize("pooling", ["mean", "cls"])
@torch.no_grad()
def test_llama_cpp_embeds_as_a_bert_model_does(pooling, tmp_path):
    pieces = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    pieces.normalizer, pieces.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    pieces.train_from_iterator([TEXT], trainers.WordPieceTrainer(vocab_size=500, special_tokens=specials))
    own, source = transformers.BertTokenizer(vocab=pieces.get_vocab()), tmp_path / "source"
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=512, initializer_range=0.1, **sizes)).eval()
    for vector in (parameter for parameter in model.parameters() if parameter.dim() == 1):
        vector.add_(torch.randn_like(vector) * 0.2)
    model.save_pretrained(source)
    own.save_pretrained(source)
    (source / "1_Pooling").mkdir()
    (source / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode": pooling}))
    report = qtool.quantize(source, "awq", tmp_path / "out", gguf_type="Q8_0", samples=4, **QUICK)
    assert report.evaluation.cosine > 0.999 and qtool.verify(tmp_path / "out", quick=True).ok
    prompt = " ".join(PROMPT.split())
    states = model(**own(prompt, return_tensors="pt")).last_hidden_state[0]
    expected = states.mean(0) if pooling == "mean" else states[0]
    assert torch.cosine_similarity(embeddings(tmp_path / "out/model.gguf", prompt)[0], expected, 0) > 0.999


def test_llama_cpp_knows_every_stop_token_and_the_sampling_defaults(source, tmp_path):
    own = transformers.AutoTokenizer.from_pretrained(source)
    stops = own.convert_tokens_to_ids(["<s>", *"QZXWVU"])
    edit_json(source / "generation_config.json", lambda it: it.update(eos_token_id=stops, temperature=0.25, top_k=7))
    with pytest.raises(qtool.InputError, match="no room to mark U as a stop"):
        qtool.quantize(source, "int8", tmp_path / "out", format="gguf", no_eval=True)
    edit_json(source / "generation_config.json", lambda it: it.update(eos_token_id=stops[:-1]))
    qtool.quantize(source, "int8", tmp_path / "out", format="gguf", no_eval=True)
    said = start_up_log(tmp_path / "out/model.gguf")
    assert set(map(int, re.findall(r"EOG token += (\d+)", said))) == set(stops[:-1])
    assert "top_k = 7," in said and "temp = 0.250" in said


def byte_level(*splits, ignore_merges=False):
    bpe = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    in_bytes = pre_tokenizers.ByteLevel(
        add_prefix_space=False, use_regex=all(isinstance(s, pre_tokenizers.Digits) for s in splits)
    )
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


def gemma():
    bpe = sentencepiece()
    bpe.normalizer = normalizers.Replace(" ", "\u2581")
    bpe.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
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
        lambda: byte_level(QWEN35_SPLIT),
        lambda: byte_level(GPT4O_SPLIT),
        lambda: byte_level(pre_tokenizers.Split(Regex(LLAMA3_SPLIT), "removed", invert=True)),
        lambda: byte_level(*DEEPSEEK_SPLITS),
        sentencepiece,
        gemma,
    ],
    ids=[
        "gpt-2",
        "smollm",
        "llama-bpe",
        "smaug-bpe",
        "qwen2",
        "tekken",
        "qwen35",
        "gpt-4o",
        "granite",
        "deepseek-v3",
        "sentencepiece",
        "gemma",
    ],
)
@pytest.mark.mostly_slow
def test_llama_cpp_tokenizes_as_the_source_does(make, source, tmp_path):
    own = transformers.TokenizersBackend(tokenizer_object=make(), bos_token="<s>", eos_token="<s>")
    own.save_pretrained(source)
    report = qtool.quantize(source, "int8", tmp_path / "out", format="gguf", no_eval=True)
    after_control = run("llama-tokenize", "-m", tmp_path / "out/model.gguf", "-p", "the end<s>and", "--ids")
    is_warned = any("legacy=False" in note for note in report.notes)
    assert (json.loads(after_control) != own("the end<s>and").input_ids) == is_warned
    (tmp_path / "text").write_text(TEXT, encoding="utf-8")
    said = run("llama-tokenize", "-m", tmp_path / "out/model.gguf", "-f", tmp_path / "text", "--ids", "--no-escape")
    assert json.loads(said) == own(TEXT).input_ids
    fields = gguf.GGUFReader(tmp_path / "out/model.gguf").fields
    assert fields["tokenizer.chat_template"].contents() == tokenizer().chat_template


@pytest.mark.parametrize(("merges_across_lines", "kind"), [(False, "gemma4"), (True, "llama")])
def test_llama_cpp_tokenizes_as_gemma_4_does(merges_across_lines, kind, tmp_path):
    source, stored = save(family_model("gemma4_moe"), tmp_path / "source"), json.loads(gemma().to_str())
    if not merges_across_lines:
        merges = stored["model"]["merges"]
        stored["model"]["merges"] = [pair for pair in merges if re.fullmatch(r"[^\n]+|\n+", "".join(pair))]
    bpe = Tokenizer.from_str(json.dumps(stored))
    bpe.pre_tokenizer = None
    bpe.add_special_tokens(["<|tool_call>"])
    own = transformers.TokenizersBackend(tokenizer_object=bpe, bos_token="<s>", eos_token="<s>")
    own.save_pretrained(source)
    qtool.quantize(source, "int8", tmp_path / "out", format="gguf", no_eval=True)
    (tmp_path / "text").write_text(text := f"{TEXT}<|tool_call>call", encoding="utf-8")
    said = run("llama-tokenize", "-m", tmp_path / "out/model.gguf", "-f", tmp_path / "text", "--ids", "--no-escape")
    assert json.loads(said) == own(text).input_ids
    fields = gguf.GGUFReader(tmp_path / "out/model.gguf").fields
    assert fields["tokenizer.ggml.model"].contents() == kind
    assert (
        fields["tokenizer.ggml.token_type"].contents(own.convert_tokens_to_ids("<|tool_call>"))
        == gguf.TokenType.USER_DEFINED
    )


MIXES = [name for name in MAIN_TYPES if not name.startswith(("MXFP4", "Q2_0", "Q2_K_S", "IQ1", "IQ2", "IQ3"))]


@pytest.mark.parametrize(
    ("family", "changes", "mixes"),
    [
        ("llama3", {"num_key_value_heads": 1}, MIXES),
        slow("llama3", {"num_hidden_layers": 17}, MIXES),
        ("llama", {"num_hidden_layers": 9}, ["Q4_K_M"]),
        ("llama", {"intermediate_size": 288}, ["Q2_K", "Q4_K_M", "Q5_K_M", "IQ4_XS"]),
        ("llama", {"intermediate_size": 200}, ["Q4_K_M"]),
        slow("mixtral", {"num_local_experts": 8}, ["Q3_K_M", "Q3_K_L", "MXFP4"]),
        slow("qwen3.5_moe", {}, ["Q2_K", "Q4_K_M"]),
    ],
)
@pytest.mark.mostly_slow
def test_the_mix_is_llama_quantize_s_and_the_error_no_greater(family, changes, mixes, tmp_path):
    source = save(family_model(family, hidden_size=256, **changes), tmp_path / "source")
    report = qtool.quantize(source, "int4", tmp_path / "out", gguf_type=["F16", *mixes], no_eval=True)
    files = {variant.name: tmp_path / "out" / variant.files[0] for variant in report.variants}

    def tensors(file):
        return {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}

    def error(found):
        pairs = ((gguf.dequantize(t.data, t.tensor_type) for t in (found[name], fine[name])) for name in fine)
        return sum(np.square(values - expected).sum() for values, expected in pairs)

    fine = tensors(files["F16"])
    for mix in mixes:
        run("llama-quantize", files["F16"], tmp_path / "theirs.gguf", mix.replace("MXFP4", "MXFP4_MOE"), 1)
        ours, theirs = tensors(files[mix]), tensors(tmp_path / "theirs.gguf")
        assert {n: t.tensor_type for n, t in ours.items()} == {n: t.tensor_type for n, t in theirs.items()}, mix
        assert mix == "BF16" or error(ours) <= 1.001 * error(theirs), mix


@pytest.mark.parametrize(
    ("family", "kind"), [("llama", "IQ3_S"), slow("granite4_hybrid", "Q4_K_M"), slow("qwen3.5", "Q3_K_S")]
)
def test_a_file_of_llama_quantize_s_is_scored_as_llama_cpp_runs_it(family, kind, command, tmp_path):
    source = save(family_model(family, hidden_size=256, mamba_d_head=64), tmp_path / "source")
    qtool.quantize(source, output="floats", gguf_type="F16", no_eval=True)
    run("llama-quantize", "floats/model.gguf", "theirs.gguf", kind, 1)
    reference = Reference.alone(open_source(source), trusted=False)
    written = reference.gguf_file(tmp_path / "theirs.gguf")
    model = whole_model(written.outline, written.weights, source, torch.device("cpu"))
    assert distance(decoded_logits(tmp_path / "theirs.gguf", tmp_path), model) < 0.004
    flags = ["--against", source, "--eval-samples", 2, "--seq-len", 32, "--json"]
    ranked = command("compare", "theirs.gguf", "floats", *flags).json["folders"]
    assert [(each["folder"], each["scheme"]) for each in ranked] == [("floats", "F16"), ("theirs.gguf", kind)]
    verdict = command("verify", "theirs.gguf", "--max-kl", 10, *flags).json
    assert verdict["ok"] and verdict["evaluation"]["kl"] == ranked[1]["kl"] > 100 * ranked[0]["kl"]
