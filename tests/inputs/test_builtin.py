"""The built-in mix of kinds, and its blend with a user's data."""

import json
from collections import Counter

import pytest
import torch
from small_models import QUICK, tokenizer
from transformers import AutoModelForCausalLM

import qtool
from qtool.inputs.builtin import CORPUS, SHARES, builtin_text, mixed_windows
from qtool.schema.recipe import read_recipe


def test_calibration_and_evaluation_share_no_passage():
    runs = []
    for purpose in ("calibration", "evaluation"):
        words = " ".join(file.read_text(encoding="utf-8") for file in (CORPUS / purpose).iterdir()).split()
        runs.append({tuple(words[start : start + 12]) for start in range(len(words) - 11)})
    assert not runs[0] & runs[1]


@pytest.mark.parametrize(("count", "length"), [(1, 16), (7, 100), (64, 128), (5000, 512)])
def test_windows_are_whole_different_and_in_their_shares(count, length):
    found, tokens = mixed_windows(tokenizer(), "calibration", SHARES["calibration"], count, length, [0])
    assert len(found) == min(count, tokens // length) == len({tuple(ids) for _, ids in found})
    assert {len(ids) for _, ids in found} == {length}
    assert all(tokenizer().decode(ids).startswith("<s>") for kind, ids in found if kind != "chat")
    if count == 64:
        total = sum(SHARES["calibration"][kind] for kind in ("reference", "prose", "code", "multilingual", "chat"))
        for kind, taken in Counter(kind for kind, _ in found).items():
            assert abs(taken - count * SHARES["calibration"][kind] / total) < 1
        assert any("<s>[user] " in tokenizer().decode(ids) for kind, ids in found if kind == "chat")


@pytest.mark.parametrize("template", ["{{ raise_exception('no') }}", "{% for m in messages %}{{ m.role }}{% endfor %}"])
def test_a_template_that_fails_or_drops_the_text_leaves_plain_chats(template, monkeypatch):
    monkeypatch.setattr(tokenizer(), "chat_template", template)
    found, _ = mixed_windows(tokenizer(), "evaluation", {"chat": 1}, 1, 32, [])
    first = json.loads((CORPUS / "evaluation/chats.jsonl").read_text(encoding="utf-8").splitlines()[0])
    assert tokenizer().decode(found[0][1]).startswith(first["messages"][0]["content"][:20])


@torch.no_grad()
def test_each_domain_s_kl_is_that_of_stock_transformers(source_of, tmp_path):
    source = source_of(initializer_range=0.1)
    found = qtool.quantize(source, "int4", tmp_path, device="cpu", seq_len=128, eval_samples=16).evaluation
    windows, _ = mixed_windows(tokenizer(), "evaluation", SHARES["evaluation"], 16, 128, [])
    models = [AutoModelForCausalLM.from_pretrained(folder) for folder in (source, tmp_path)]
    assert list(found.domains) == ["prose", "chat", "code", "multilingual"]
    for name, domain in found.domains.items():
        ids = torch.tensor([ids for kind, ids in windows if kind == name])
        p, q = (model(ids).logits[:, :-1].log_softmax(-1) for model in models)
        assert domain.kl == pytest.approx(float((p.exp() * (p - q)).sum(-1).mean()), rel=1e-3)
        assert domain.grade != "unjudged"
    assert "its worst domain" in found.meaning
    assert all(len(tokenizer()(passage.text).input_ids) >= 16 for passage in found.passages)


def test_a_user_s_data_is_blended_unless_the_recipe_says_no(source_of, tmp_path):
    (text := tmp_path / "own.txt").write_text(builtin_text("evaluation")[-9000:], encoding="utf-8")
    (alone := tmp_path / "alone.yaml").write_text("{scheme: {type: int4}, rounding: compensated, general_text: 0}")
    flags = {"calib": text, "samples": 8, **QUICK}
    blended = qtool.quantize(source_of(), "gptq", tmp_path / "blended", **flags)
    plain = qtool.quantize(source_of(), recipe=alone, output=tmp_path / "plain", **flags)
    counts = [(each.calibration_text.windows, each.calibration_text.general_windows) for each in (blended, plain)]
    assert counts == [(8, 3), (8, 0)] and blended.calibration_text.sha256 != plain.calibration_text.sha256
    assert "8 samples of private data, and 3 from the built-in text" in (tmp_path / "blended/README.md").read_text()


def test_a_recipe_that_an_earlier_release_saved_keeps_to_the_user_s_data(pytestconfig):
    saved = list((pytestconfig.rootpath / "tests/golden").glob("0.[123].*/*/qtool-recipe.yaml"))
    assert saved and {read_recipe(file).general_text for file in saved} == {0}
