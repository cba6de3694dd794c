"""Blocks that leave their keys and values for later ones, as Gemma 4's do, still run one at a time."""

import pytest
import torch
from laptop_models import family_model
from small_models import QUICK, opened, quick_windows, save, token_ids

import qtool
from qtool.model.streaming.blocks import load_blocks
from qtool.model.streaming.halving import halved
from qtool.model.streaming.store import ActivationStore
from qtool.model.streaming.stream import Stream


@torch.no_grad()
def test_a_stream_gives_the_model_s_logits_though_it_is_saved_and_halved_on_the_way(tmp_path):
    model, batches = family_model("gemma4"), [{"input_ids": token_ids(4, 16)}]
    skeleton, weights = opened(save(model, tmp_path / "source"))
    stream = Stream.start(skeleton, weights, batches, ActivationStore())
    for block in load_blocks(skeleton, weights, "", skeleton.blocks[:2]):
        stream.advance(block)
    stream.save(tmp_path / "saved")
    stream = Stream.start(skeleton, weights, halved(batches, 1), ActivationStore())
    stream.restore(tmp_path / "saved")
    stream.halve(batches, 1)
    for block in load_blocks(skeleton, weights, "", skeleton.blocks[2:4]):
        stream.advance(block)
    torch.testing.assert_close(torch.cat(list(stream.logits(64))), model(**batches[0]).logits.flatten(0, 1))


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)])
@torch.no_grad()
def test_calibration_holds_one_block_and_beats_nearest_rounding(dtype, tmp_path, monkeypatch):
    monkeypatch.setattr("qtool.planning.plan.calibration_dtype", lambda device: dtype)
    model = family_model("gemma4")
    source = save(model, tmp_path / "source")
    plain, report = (qtool.quantize(source, each, tmp_path / each, samples=32, **QUICK) for each in ("int4", "awq"))
    assert not any("cannot run apart" in note for note in report.notes)
    assert report.evaluation.kl < 0.9 * plain.evaluation.kl
    ids = torch.tensor(quick_windows())
    p, q = (each(ids).logits[:, :-1].log_softmax(-1) for each in (model, qtool.load(tmp_path / "awq")))
    assert report.evaluation.kl == pytest.approx(float((p.exp() * (p - q)).sum(-1).mean()), rel=0.01)
