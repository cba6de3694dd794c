"""Folders of sentence-transformers, which is the oracle."""

import peft
import pytest
import torch
import transformers
from folders import edit_json
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from small_models import save

import qtool
from qtool.inputs.builtin import builtin_text

SENTENCES = [" ".join(builtin_text("evaluation").split()[start : start + 9]) for start in range(0, 90, 9)]

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def encoder(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=512, initializer_range=0.2, **sizes)
    folder = save(transformers.BertModel(config), tmp_path / "encoder")
    (folder / "chat_template.jinja").unlink()
    edit_json(folder / "tokenizer_config.json", lambda settings: settings.update(pad_token="<s>"))
    return folder


def embedder(encoder, *stages):
    return SentenceTransformer(modules=[modules.Transformer(str(encoder)), *stages], device="cpu")


def vectors(folder):
    return SentenceTransformer(str(folder), device="cpu").encode(SENTENCES, convert_to_tensor=True)


def test_an_adapter_s_own_stages_take_the_place_of_the_base_s(encoder, tmp_path):
    embedder(encoder, modules.Pooling(64, "mean"), modules.Normalize()).save(str(tmp_path / "base"))
    model = embedder(tmp_path / "base", modules.Pooling(64, "cls"), modules.Dense(64, 32))
    model.add_adapter(peft.LoraConfig(r=4, target_modules=["query", "value"], init_lora_weights=False))
    model.save(str(tmp_path / "lora"))
    expected = model.eval().encode(SENTENCES, convert_to_tensor=True)
    qtool.quantize(tmp_path / "lora", "int8", tmp_path / "out", eval_samples=8)
    assert (vectors(tmp_path / "out") - expected).norm() < 0.05 * expected.norm()


def test_the_grade_is_that_of_the_vectors_after_every_stage(encoder, tmp_path):
    norm = modules.LayerNorm(128)
    torch.nn.init.normal_(norm.norm.weight)
    later = norm, modules.Normalize(), modules.Dense(128, 32, use_residual=True), modules.Dropout()
    embedder(encoder, modules.Pooling(64, ("max", "cls")), *later).save(str(source := tmp_path / "source"))
    (source / "1_Pooling").rename(source / "pool")
    edit_json(source / "modules.json", lambda stages: stages[1].update(path="pool"))
    (tmp_path / "text.txt").write_text("\n".join(SENTENCES))
    report = qtool.quantize(source, "int4", tmp_path / "out", eval=tmp_path / "text.txt")
    expected = torch.cosine_similarity(vectors(source), vectors(tmp_path / "out")).mean().item()
    assert 1 - report.evaluation.cosine == pytest.approx(1 - expected, rel=0.02)


def test_a_stage_that_qtool_cannot_run_is_refused_by_name_or_carried_ungraded(encoder, tmp_path):
    embedder(encoder, modules.CNN(64, 8), modules.Pooling(24)).save(str(source := tmp_path / "source"))
    for flags in ({}, {"format": "gguf", "no_eval": True}):
        with pytest.raises(qtool.InputError, match="the stage CNN"):
            qtool.quantize(source, "int8", tmp_path / "out", device="meta", **flags)
    qtool.quantize(source, "int8", tmp_path / "out", no_eval=True)
    assert (vectors(tmp_path / "out") - vectors(source)).norm() < 0.05 * vectors(source).norm()
