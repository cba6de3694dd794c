"""Decoders that embed, rerank or attend both ways, and settings that llama.cpp does not follow."""

import json

import gguf
import pytest
import torch
import transformers
from folders import edit_config, edit_json
from laptop_models import FAMILIES, YARN, family_model
from llama_cpp import PROMPT, embeddings, last_logits, needs_llama_cpp, run, score
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer import modules
from small_models import QUICK, save, tokenizer
from tokenizers import Tokenizer

import qtool

pytestmark = [needs_llama_cpp, pytest.mark.filterwarnings("ignore")]

LINE = " ".join(PROMPT.split())[:80].strip()


def as_gguf(source, tmp_path, **flags):
    report = qtool.quantize(source, output=tmp_path / "out", gguf_type="F16", **QUICK | flags)
    assert qtool.verify(tmp_path / "out", quick=True).ok
    return report, tmp_path / "out/model.gguf"


def is_near(found, expected):
    return found.shape == expected.shape and (found - expected).norm() < 0.005 * expected.norm()


def padded_source(model, folder):
    edit_json(save(model, folder) / "tokenizer_config.json", lambda settings: settings.update(pad_token="<s>"))
    return str(folder)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
@torch.no_grad()
def test_a_decoder_that_attends_both_ways_gives_the_source_s_states(family, tmp_path):
    edit_config(source := save(causal := family_model(family), tmp_path / "source"), is_causal=False)
    ids = tokenizer()(LINE, return_tensors="pt").input_ids
    expected = transformers.AutoModel.from_pretrained(source)(ids).last_hidden_state.mean(1)
    assert not is_near(causal.model(ids).last_hidden_state.mean(1), expected)
    assert is_near(embeddings(as_gguf(source, tmp_path)[1], LINE, "--pooling", "mean"), expected)


@pytest.mark.parametrize(("mode", "architecture"), [("lasttoken", "Qwen3ForCausalLM"), ("mean", "Qwen3Model")])
def test_a_decoder_s_pooling_needs_no_flag(mode, architecture, tmp_path):
    decoder = padded_source(family_model("qwen3", tie_word_embeddings=True), tmp_path / "decoder")
    (tmp_path / "decoder/chat_template.jinja").unlink()
    model = SentenceTransformer(modules=[modules.Transformer(decoder), modules.Pooling(128, mode)], device="cpu")
    model.save(str(source := tmp_path / "source"))
    edit_config(source, architectures=[architecture])
    report, file = as_gguf(source, tmp_path)
    assert is_near(embeddings(file, LINE), model.encode([LINE], convert_to_tensor=True))
    assert report.running_command.startswith("llama-embedding") and report.evaluation.cosine > 0.9999


@pytest.mark.parametrize("irrelevant", [70, None])
def test_a_reranker_gives_its_score(irrelevant, tmp_path):
    model = family_model("qwen3")
    model.lm_head.weight.data *= 4
    decoder = padded_source(model, tmp_path / "decoder")
    transformer = modules.Transformer(decoder, transformer_task="text-generation")
    reranker = CrossEncoder(modules=[transformer, LogitScore(60, irrelevant)], device="cpu")
    reranker.save(str(source := tmp_path / "source"))
    report, file = as_gguf(source, tmp_path)
    pairs = [("Why is it blue?", "It scatters light."), ("Who came?", "Nobody at all came.")]
    expected = reranker.predict(pairs, activation_fn=torch.nn.Sigmoid(), convert_to_tensor=True)
    found = torch.tensor([score(file, *pair) for pair in pairs])
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=0)
    assert "--reranking" in report.running_command and abs(expected[0] - expected[1]) > 0.01


@torch.no_grad()
def test_a_reranker_of_qwen_s_is_known_by_its_card(tmp_path):
    model = family_model("qwen3", vocab_size=544, max_position_embeddings=512)
    own = transformers.AutoTokenizer.from_pretrained(source := save(model, tmp_path / "source"))
    own.add_tokens(["yes", "no"])
    own.save_pretrained(source)
    (source / "README.md").write_text("---\npipeline_tag: text-ranking\n---\n")
    file = as_gguf(source, tmp_path)[1]
    prompt = gguf.GGUFReader(file).fields["tokenizer.chat_template.rerank"].contents()
    logits = model(**own(prompt.format(query="Why?", document="So."), return_tensors="pt")).logits[0, -1]
    expected = logits[own.convert_tokens_to_ids(["yes", "no"])].softmax(0)[0].item()
    assert score(file, "Why?", "So.") == pytest.approx(expected, abs=2e-3)


def test_a_byte_level_bpe_stays_one_whatever_its_config_calls_it(source, tmp_path, monkeypatch):
    edit_json(source / "tokenizer_config.json", lambda settings: settings.update(tokenizer_class="LlamaTokenizerFast"))
    # Before 5.22, transformers took the config's word for it.
    monkeypatch.setattr(transformers.TokenizersBackend, "_tokenizer_json_has_byte_level", lambda *a, **k: False, False)
    file = as_gguf(source, tmp_path, no_eval=True, eval_samples=None)[1]
    expected = Tokenizer.from_file(str(source / "tokenizer.json")).encode(LINE).ids
    assert json.loads(run("llama-tokenize", "-m", file, "-p", LINE, "--ids")) == expected


@torch.no_grad()
def test_longrope_takes_its_short_factors_for_a_short_text(tmp_path):
    rotary = FAMILIES["phi3_long"][1]["rope_parameters"] | {"long_factor": [9.0] * 12}
    model = family_model(
        "phi3_long", rope_parameters=rotary, original_max_position_embeddings=256, max_position_embeddings=1024
    )
    found = last_logits(as_gguf(save(model, tmp_path / "source"), tmp_path)[1], tmp_path, LINE)
    assert is_near(found, model(tokenizer()(LINE, return_tensors="pt").input_ids).logits[0, -1])


@torch.no_grad()
def test_a_ramp_that_llama_cpp_rounds_is_graded_as_it_rounds_it(tmp_path):
    model = family_model("gpt_oss", rope_parameters=YARN | {"truncate": False})
    found = last_logits(as_gguf(save(model, tmp_path / "source"), tmp_path)[1], tmp_path)
    ids = tokenizer()(PROMPT, return_tensors="pt").input_ids
    assert is_near(found, qtool.load(tmp_path / "out")(ids).logits[0, -1])
    assert not is_near(found, model(ids).logits[0, -1])


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("gemma3", {"is_causal": False}, "is_causal = False with sliding-window"),
        ("gemma2", {"tie_word_embeddings": False}, "the tensor lm_head.weight"),
        ("gemma2", {"hidden_act": "gelu_pytorch_tanh", "hidden_activation": "relu"}, "the activation relu"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused(family, changes, message, command, tmp_path):
    done = command("plan", save(family_model(family, **changes), tmp_path / "source"), "--format", "gguf")
    assert (done.code, message in done.err) == (2, True), done.err
