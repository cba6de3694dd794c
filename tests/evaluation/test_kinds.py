"""Models that do not continue text. Each measure is worked out again with stock transformers."""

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
    stages = {"modules.json": "[]", "1_Pooling/config.json": json.dumps({f"pooling_mode_{pooling}": True})}
    for name, content in (stages | {"2_Dense/model.safetensors": "weights"}).items():
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(content)
    report = qtool.quantize(source, "int4", tmp_path / "out", eval=sentences)
    assert {*stages, "2_Dense/model.safetensors"} <= set(report.files)
    # sentence-transformers calls `forward`, and so runs no hooks.
    states = [[model.forward(**batch).last_hidden_state[0] for batch in encoded()] for model in both(report)]
    pooled = [torch.stack([s.mean(0) if pooling == "mean_tokens" else s[0] for s in side]) for side in states]
    assert 1 - report.evaluation.cosine == pytest.approx(1 - torch.cosine_similarity(*pooled).mean().item(), rel=0.01)


@pytest.mark.xfail(is_older("transformers", "5.27"), reason="it unpacks T5 too late", raises=AttributeError)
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
