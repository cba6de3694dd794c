"""Models that do not continue text. Each measure is worked out again with stock transformers."""

import copy
import json

import numpy as np
import pytest
import soundfile
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file, save_file
from small_models import token_ids, tokenizer
from tiny_configs import tiny_config, tiny_model

import qtool
from qtool.common.libraries import is_older

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
SENTENCES = [f"{count} boats left the {place}." for count in (2, 30, 417) for place in ("harbour", "bay", "old mill")]


def saved(model_class, config, folder, *preprocessors):
    torch.manual_seed(0)
    for part in (model_class(config), *preprocessors):
        part.save_pretrained(folder)
    return folder


def both(report):
    """The float model, and the quantized one as the report says to load it."""
    namespace = {}
    exec(report.loading_code, namespace)
    assert report.format == "compressed-tensors"
    assert {check.status for check in qtool.verify(report.output).checks} == {"passed"}
    return type(namespace["model"]).from_pretrained(report.source), namespace["model"]


@torch.no_grad()
def stock_kl(report, batches):
    p, q = (torch.cat([model(**batch).logits.flatten(0, -2) for batch in batches]) for model in both(report))
    return torch.nn.functional.kl_div(q.log_softmax(-1), p.softmax(-1), reduction="batchmean").item()


@pytest.fixture
def sentences(tmp_path):
    (tmp_path / "sentences.txt").write_text("\n".join(SENTENCES))
    return tmp_path / "sentences.txt"


def encoded():
    return [{"input_ids": tokenizer()(sentence, return_tensors="pt").input_ids} for sentence in SENTENCES]


@pytest.mark.parametrize("method", ["int4", "awq"])
def test_a_classifier_is_judged_by_its_labels(method, sentences, tmp_path):
    config = hf.BertConfig(vocab_size=512, num_labels=3, initializer_range=0.1, **SIZES)
    source = saved(hf.BertForSequenceClassification, config, tmp_path / "source", tokenizer())
    report = qtool.quantize(source, method, tmp_path / "out", eval=sentences, samples=16)
    assert (report.evaluation.measure, report.evaluation.tokens) == ("logits", len(SENTENCES))
    assert report.evaluation.kl == pytest.approx(stock_kl(report, encoded()), rel=0.01)


@pytest.mark.parametrize("pooling", ["mean_tokens", "cls_token"])
def test_an_embedder_is_judged_by_its_cosine_and_keeps_its_stages(pooling, sentences, tmp_path):
    config = hf.BertConfig(vocab_size=512, initializer_range=0.1, **SIZES)
    source = saved(hf.BertModel, config, tmp_path / "source", tokenizer())
    listed = json.dumps([{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}])
    stages = {"modules.json": listed, "1_Pooling/config.json": json.dumps({f"pooling_mode_{pooling}": True})}
    for name, content in stages.items():
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(content)
    report = qtool.quantize(source, "int4", tmp_path / "out", eval=sentences)
    assert set(stages) <= set(report.files)
    # sentence-transformers calls `forward`, and so runs no hooks.
    states = [[model.forward(**batch).last_hidden_state[0] for batch in encoded()] for model in both(report)]
    pooled = [torch.stack([s.mean(0) if pooling == "mean_tokens" else s[0] for s in side]) for side in states]
    assert 1 - report.evaluation.cosine == pytest.approx(1 - torch.cosine_similarity(*pooled).mean().item(), rel=0.01)


@pytest.mark.xfail(is_older("transformers", "5.27"), reason="it unpacks T5 too late", raises=AttributeError)
@pytest.mark.slow
def test_an_encoder_decoder_is_streamed_through_both_halves(sentences, tmp_path):
    config = hf.T5Config(vocab_size=512, d_model=128, d_ff=256, d_kv=32, num_layers=2, num_heads=4)
    config.decoder_start_token_id = 0
    source = saved(hf.T5ForConditionalGeneration, config, tmp_path / "source", tokenizer())
    # As in flan-t5: the two halves share a table, and the head has its own.
    save_file(
        load_file(source / "model.safetensors") | {"lm_head.weight": torch.randn(512, 128)},
        source / "model.safetensors",
    )
    report = qtool.quantize(source, "awq", tmp_path / "out", eval=sentences, samples=16)
    assert len(report.evaluation.blocks) == 4
    batches = [batch | {"labels": batch["input_ids"]} for batch in encoded()]
    assert report.evaluation.kl == pytest.approx(stock_kl(report, batches), rel=0.01)


@pytest.fixture
def vision(tmp_path):
    config = hf.ViTConfig(image_size=32, patch_size=8, num_labels=5, initializer_range=0.1, **SIZES)
    processor = hf.ViTImageProcessorPil(size={"height": 32, "width": 32})
    return saved(hf.ViTForImageClassification, config, tmp_path / "source", processor), processor


def test_a_vision_model_takes_a_folder_of_images(vision, tmp_path):
    (source, processor), random, folder = vision, np.random.default_rng(0), tmp_path / "images"
    folder.mkdir()
    for name, mode in {"a.PNG": "RGBA", "b.jpg": "L", "c.png": "RGB", "d.gif": "P"}.items():
        Image.fromarray(random.integers(256, size=(40, 50, 3), dtype=np.uint8)).convert(mode).save(folder / name)
    report = qtool.quantize(source, "awq", tmp_path / "out", calib=folder, eval=folder)
    batches = [processor(Image.open(file).convert("RGB"), return_tensors="pt") for file in folder.iterdir()]
    assert report.evaluation.kl == pytest.approx(stock_kl(report, batches), rel=0.01)
    assert any("100% of the evaluation data" in note for note in report.notes)
    (folder / "e.png").write_text("no picture")
    with pytest.raises(qtool.InputError, match=r"Cannot read .*e\.png"):
        qtool.quantize(source, "awq", tmp_path / "again", calib=folder)


def test_with_no_images_only_data_free_methods_run_and_the_report_says_what_it_used(vision, tmp_path):
    with pytest.raises(qtool.InputError, match="calibrates on images"):
        qtool.quantize(vision[0], "awq", tmp_path / "out")
    report = qtool.quantize(vision[0], "int4", tmp_path / "out")
    assert report.evaluation_text.description == "8 images of random noise"
    assert any("random noise" in note for note in report.notes)
    assert (report.ok, report.evaluation.grade) == (True, "unjudged")
    assert report.evaluation.next_step == "Pass a folder of images with --eval."


def test_a_speech_model_takes_sounds_at_any_rate(tmp_path):
    stack = {"conv_dim": (32, 32), "conv_stride": (20, 16), "conv_kernel": (20, 16), "num_conv_pos_embeddings": 16}
    extractor, folder = hf.Wav2Vec2FeatureExtractor(), tmp_path / "sounds"
    source = saved(
        hf.Wav2Vec2ForCTC, hf.Wav2Vec2Config(initializer_range=0.1, **SIZES, **stack), tmp_path / "source", extractor
    )
    folder.mkdir()

    def chirp(rate):
        return np.sin(2000 * (np.arange(rate) / rate) ** 2) / 2

    soundfile.write(folder / "mono.flac", chirp(16_000), 16_000)
    soundfile.write(folder / "stereo.WAV", np.stack([chirp(44_100)] * 2, 1), 44_100)
    report = qtool.quantize(source, "gptq", tmp_path / "out", calib=folder, eval=folder)
    batch = extractor(chirp(16_000), sampling_rate=16_000, return_tensors="pt")
    assert report.evaluation.kl == pytest.approx(stock_kl(report, [batch]), rel=0.05)


def test_the_tower_of_a_vision_language_model_stays_float(tmp_path):
    for part in (tiny_model("gemma3"), tokenizer()):
        part.save_pretrained(tmp_path / "source")
    report = qtool.quantize(tmp_path / "source", device="meta", output=tmp_path / "out", skip="layers.0.mlp")
    quantized = [entry.name for entry in report.tensors if entry.quantized]
    assert len(quantized) == 7 + 4
    assert all("language_model" in name for name in quantized)


def test_a_wrapper_opens_whole_and_as_its_decoder_alone(tmp_path):
    source = saved(hf.Qwen3_5MoeForConditionalGeneration, tiny_config("qwen3_5_moe"), tmp_path / "source")
    qtool.quantize(source, "int4", tmp_path / "out", skip="layers.0.linear_attn", no_eval=True)
    expected = qtool.load(tmp_path / "out")(token_ids()).logits
    for loader in (hf.Qwen3_5MoeForConditionalGeneration, hf.AutoModelForCausalLM):
        torch.testing.assert_close(
            loader.from_pretrained(tmp_path / "out")(token_ids()).logits, expected, atol=1e-4, rtol=1e-3
        )


def test_an_embedder_with_two_sentences_is_evaluated_on_what_there_is(tmp_path):
    source = saved(hf.BertModel, hf.BertConfig(vocab_size=512, **SIZES), tmp_path / "source", tokenizer())
    (tmp_path / "two.txt").write_text("\n".join(SENTENCES[:2]))
    found = qtool.quantize(source, "int8", tmp_path / "out", eval=tmp_path / "two.txt").evaluation
    assert (found.grade, found.neighbour_overlap, found.cosine > 0.999) == ("unjudged", None, True)


@pytest.mark.parametrize("decoder", [False, True])
@torch.no_grad()
def test_neighbours_are_found_after_the_model_s_own_pooling_and_dense_layer(decoder, sentences, tmp_path):
    kind, config = (hf.LlamaForCausalLM, hf.LlamaConfig) if decoder else (hf.BertModel, hf.BertConfig)
    source = saved(kind, config(vocab_size=512, initializer_range=0.3, **SIZES), tmp_path / "source", tokenizer())
    dense = torch.nn.Linear(128, 6)
    stages = {
        "modules.json": [{"path": "2_Dense", "type": "sentence_transformers.models.Dense"}],
        "1_Pooling/config.json": {"pooling_mode": "lasttoken" if decoder else "max"},
        "2_Dense/config.json": {"activation_function": "torch.nn.modules.activation.Tanh"},
    }
    for name, content in stages.items():
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(json.dumps(content))
    save_file(dense.state_dict(prefix="linear."), source / "2_Dense/model.safetensors")
    report = qtool.quantize(source, "int4", tmp_path / "out", eval=sentences, max_kl=100)
    vectors = []
    for model in both(report):
        states = [model(**batch, output_hidden_states=True).hidden_states[-1][0] for batch in encoded()]
        pooled = torch.stack([each[-1] if decoder else each.amax(0) for each in states])
        vectors.append(torch.nn.functional.normalize(dense(pooled).tanh()))
    expected, found = ((unit @ unit.T).fill_diagonal_(-2).topk(3).indices.tolist() for unit in vectors)
    overlap = sum(len({*one} & {*other}) for one, other in zip(expected, found, strict=True)) / 27
    assert report.evaluation.neighbour_overlap == pytest.approx(overlap) and overlap < 1
    assert report.evaluation.cosine == pytest.approx(float((vectors[0] * vectors[1]).sum(1).mean()), abs=1e-4)
    assert "widened" in report.in_memory["sentence-transformers"]


@torch.no_grad()
def test_speech_is_judged_by_word_error_against_the_float_transcript(tmp_path, monkeypatch):
    monkeypatch.setattr("qtool.evaluation.replies.TRANSCRIPT_TOKENS", 20)
    sizes = {"d_model": 128, "num_mel_bins": 16, "max_source_positions": 50, "vocab_size": 512, "init_std": 0.3}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 128}
    tokens = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0) | {"decoder_start_token_id": 1}
    config = hf.WhisperConfig(**sizes, **tokens, begin_suppress_tokens=None)
    extractor, sounds = hf.WhisperFeatureExtractor(feature_size=16, chunk_length=1), tmp_path / "sounds"
    source = saved(hf.WhisperForConditionalGeneration, config, tmp_path / "source", extractor, tokenizer())
    assert qtool.quantize(source, "int4", tmp_path / "out").evaluation.grade == "unjudged"
    sounds.mkdir()
    for pitch in (300, 900, 2700):
        soundfile.write(sounds / f"{pitch}.wav", np.sin(pitch * np.linspace(0, 2, 16_000) ** 2), 16_000, "FLOAT")
    report = qtool.quantize(source, "int4", tmp_path / "out", eval=sounds, max_kl=100)
    heard = [
        extractor(soundfile.read(file)[0], sampling_rate=16_000, return_tensors="pt")
        for file in sorted(sounds.iterdir())
    ]
    expected, found = (
        [tokenizer().decode(model.generate(**sound, max_new_tokens=20)[0], skip_special_tokens=True) for sound in heard]
        for model in both(report)
    )
    replies = report.evaluation.replies
    assert [reply.prompt for reply in replies] == ["2700.wav", "300.wav", "900.wav"]
    assert all(
        r.float.endswith(e.strip()) and r.quantized.endswith(f.strip())
        for r, e, f in zip(replies, expected, found, strict=True)
    )
    assert expected != found and report.evaluation.word_error > 0


@pytest.fixture
def vision_language(tmp_path):
    own = copy.deepcopy(tokenizer())
    own.add_special_tokens({"additional_special_tokens": ["<image>"]})
    template = "{% for p in messages[0].content %}{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}:"
    pictures = hf.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
    processor = hf.LlavaProcessor(pictures, own, 8, "default", template, num_additional_image_tokens=1)
    text = hf.LlamaConfig(vocab_size=520, initializer_range=0.1, **SIZES)
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(image_size=32, patch_size=8, **SIZES), text_config=text, image_token_index=512
    )
    (images := tmp_path / "images").mkdir()
    for seed in range(5):
        Image.fromarray(np.random.default_rng(seed).integers(256, size=(40, 50, 3), dtype=np.uint8)).save(
            images / f"{seed}.png"
        )
    (images / "0.txt").write_text("\ufeffHow many boats?\r\n")
    return saved(hf.LlavaForConditionalGeneration, config, tmp_path / "source", processor), images, processor


@torch.no_grad()
@pytest.mark.slow
def test_a_vision_language_model_is_scored_on_its_own_replies_to_images(vision_language, tmp_path, monkeypatch):
    (source, images, processor), passes, forward = vision_language, [], hf.CLIPVisionModel.forward
    assert qtool.quantize(source, "int8", tmp_path / "text", seq_len=32).evaluation.grade == "unjudged"
    monkeypatch.setattr(hf.CLIPVisionModel, "forward", lambda *args, **kw: passes.append(1) or forward(*args, **kw))
    report = qtool.quantize(source, "awq", tmp_path / "out", calib=images, eval=images, samples=5, seq_len=32)
    assert report.evaluation.grade != "unjudged" and "5 images with prompts" in report.calibration_text.description
    assert 5 * 6 <= len(passes) <= 5 * 7  # once for each stream and each reply, and not for each block
    (float_model, quantized), by_token = both(report), []
    assert report.evaluation.replies[0].prompt == "0.png: How many boats?"
    for reply in report.evaluation.replies:
        name, _, prompt = reply.prompt.partition(": ")
        given = processor(Image.open(images / name), f"<image>{prompt}:", return_tensors="pt")
        ids, asked = float_model.generate(**given, max_new_tokens=4), given.input_ids.shape[1]
        assert reply.float == processor.decode(ids[0, asked:], skip_special_tokens=True).strip()
        p, q = (m(ids, given.pixel_values).logits[0, asked - 1 : -1].log_softmax(-1) for m in (float_model, quantized))
        by_token += (p.exp() * (p - q)).sum(-1).tolist()
    assert report.evaluation.kl == pytest.approx(np.mean(by_token), rel=0.01)
