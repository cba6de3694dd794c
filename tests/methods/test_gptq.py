import pytest
import torch
from small_models import ARCHITECTURES, QUICK, model_files, opened, token_ids
from torch import nn

import qtool
from qtool.methods.cholesky import factorize
from qtool.methods.gptq.algorithm import round_gptq
from qtool.methods.gptq.rounding import GptqRounding
from qtool.methods.gptq.yaqa import round_yaqa
from qtool.methods.log import Log, Shortfall
from qtool.methods.stack import Stack
from qtool.methods.statistics.reuse import Reuse
from qtool.methods.statistics.sums import LayerStatistics, Sums
from qtool.model.intercept import returning
from qtool.model.streaming.store import ActivationStore
from qtool.model.streaming.stream import Stream
from qtool.model.trace import trace_wiring
from qtool.numeric.catalog import named_format

NAMES = ["int2", "int3", "int4", "int8", "nf4", "fp8", "fp6", "fp12"]
INT4 = named_format("int4", group_size=32)


def correlated(tokens, width=150, seed=0):
    mixing = (
        torch.randn(width, width, generator=torch.Generator().manual_seed(99)) * torch.logspace(0, -2, width)[:, None]
    )
    return torch.randn(tokens, width, generator=torch.Generator().manual_seed(seed)) @ mixing


def output_error(inputs, weight, quantized):
    return float((inputs @ (quantized.decode() - weight).T).square().sum())


def by_the_stage(weight, fitted, held_out, log):
    sums = (Sums(inputs.T @ inputs, {"w": torch.zeros_like(weight)}) for inputs in (fitted, held_out))
    return GptqRounding().round([Stack(["w"], weight[None], [INT4])], [LayerStatistics(*sums)], log)


@pytest.mark.parametrize("name", NAMES)
def test_every_format_loses_less_than_with_nearest_rounding(name):
    torch.manual_seed(0)
    weight, format, seen, unseen = (
        torch.randn(24, 150),
        named_format(name, group_size=32),
        correlated(3000),
        correlated(3000, seed=1),
    )
    rounded = round_gptq(weight, factorize(seen.T @ seen, 0.01), format)
    assert output_error(unseen, weight, rounded) < 0.4 * output_error(unseen, weight, format.quantize(weight))


@pytest.mark.parametrize("name", ["int4", "nf4", "fp6"])
def test_yaqa_spares_the_outputs_that_matter(name):
    torch.manual_seed(0)
    inputs, readout, weight = correlated(3000), correlated(300, width=100), torch.randn(100, 150)
    by_column, by_row = factorize(inputs.T @ inputs, 0.01), factorize(readout.T @ readout, 0.01)
    format = named_format(name, group_size=32)
    one, two = (
        (readout @ (rounded.decode() - weight) @ inputs.T).square().sum()
        for rounded in (
            round_gptq(weight, by_column, format),
            round_yaqa(weight, by_column, by_row, format),
        )
    )
    assert two < 0.5 * one


def test_the_column_loop_is_optimal_brain_quantization():
    """Against the textbook form, which solves for the remaining columns afresh at each step."""
    torch.manual_seed(0)
    inputs, weight = correlated(2000), torch.randn(6, 150)
    factor = factorize(inputs.T @ inputs, 0.01)
    rounded = round_gptq(weight, factor, INT4)
    lower = factor.lower.double()
    hessian, order = (lower @ lower.T).flip(0, 1), factor.order.flip(0)
    off_diagonal = 1 - torch.eye(150)
    torch.testing.assert_close(
        hessian.float() * off_diagonal, (inputs.T @ inputs)[order][:, order] * off_diagonal, atol=1, rtol=1e-3
    )
    scales, zeros = (rounded.grid[part].double().repeat_interleave(32, 1)[:, order] for part in ("scales", "zeros"))
    work = weight[:, order].double()
    for j in range(150):
        nearest = ((work[:, j] / scales[:, j]).round() + zeros[:, j]).clamp(0, 15).sub(zeros[:, j]) * scales[:, j]
        work[:, j + 1 :] += (work[:, j] - nearest)[:, None] * torch.linalg.solve(
            hessian[j + 1 :, j + 1 :], hessian[j + 1 :, j]
        )
        work[:, j] = nearest
    torch.testing.assert_close(rounded.decode()[:, order], work.float())


@pytest.mark.parametrize("name", NAMES)
def test_fused_kernels_equal_their_torch_twins(name, monkeypatch, two_threads):
    torch.manual_seed(0)
    inputs, weight = correlated(500), torch.randn(21, 150) * torch.logspace(-8, 2, 21)[:, None]
    weight[3] = 0
    arguments = weight, factorize(inputs.T @ inputs, 0.01), named_format(name, group_size=64)
    fused = round_gptq(*arguments)
    monkeypatch.setattr("qtool.numeric.kernels.fusing.is_fused", lambda tensor: False)
    twin = round_gptq(*arguments)
    torch.testing.assert_close((fused.codes, fused.grid), (twin.codes, twin.grid), atol=0, rtol=0)
    assert not fused.decode()[3].any()


def test_a_hessian_that_is_not_positive_gets_more_damping_and_then_nearest_rounding():
    assert factorize(torch.tensor([[1, 1.1], [1.1, 1]]), 0.01).damping == 0.25
    weight, silence = torch.randn(8, 150), torch.zeros(4, 150)
    rounded = by_the_stage(weight, silence, silence, log := Log())
    assert log.shortfalls == {"w": [Shortfall.SINGULAR]}
    assert torch.equal(rounded["w"].codes, INT4.quantize(weight).codes)


def test_few_tokens_do_not_overfit():
    torch.manual_seed(0)
    weight, inputs, unseen = torch.randn(64, 150), torch.randn(80, 150), torch.randn(5000, 150)
    trusting = round_gptq(weight, factorize(inputs.T @ inputs, 0.01), INT4)
    guarded = by_the_stage(weight, inputs[:60], inputs[60:], Log())
    nearest = output_error(unseen, weight, INT4.quantize(weight))
    assert output_error(unseen, weight, trusting) > 1.5 * nearest
    assert output_error(unseen, weight, guarded["w"]) < 1.05 * nearest


@pytest.mark.parametrize(
    ("model_type", "changes", "writers"),
    [
        ("llama", {}, {"o_proj": 1, "down_proj": 1}),
        ("granite", {"intermediate_size": 256, "residual_multiplier": 0.25}, {"o_proj": 0.25, "down_proj": 0.25}),
        ("gpt_neox", {}, {"dense": 1, "dense_4h_to_h": 1}),
        ("opt", {}, {"out_proj": 1, "fc2": 1}),
        ("gemma2", {}, {}),
    ],
)
def test_the_layers_that_add_to_the_residual_stream_are_found(model_type, changes, writers, source_of):
    skeleton, weights = opened(source_of(model_type, **changes))
    stream = Stream.start(skeleton, weights, [token_ids(1)], ActivationStore())
    found = trace_wiring(stream.load_next(), skeleton.layers, stream.call(0)).writers
    assert {name.rpartition(".")[2]: factor for name, factor in found.items()} == writers


def test_a_later_layer_makes_up_for_the_error_of_an_earlier_one(tmp_path):
    torch.manual_seed(0)
    module, inputs = nn.Sequential(nn.Linear(32, 128), nn.Linear(128, 16)), torch.randn(4000, 32)
    (tmp_path / "r.yaml").write_text("{scheme: {type: int8}, rules: [{match: '0', scheme: {type: int3}}]}")
    nearest, compensated = (
        qtool.compare(
            module,
            qtool.quantize_module(module, recipe=tmp_path / "r.yaml", rounding=rounding, calibration=[inputs]),
            torch.randn(500, 32),
        )
        for rounding in ("nearest", "compensated")
    )
    assert compensated.mse < 0.3 * nearest.mse
    assert compensated.same_weights


@pytest.mark.parametrize("model_type", ARCHITECTURES)
@pytest.mark.mostly_slow
def test_whole_models_gain(model_type, source_of, tmp_path):
    plain, compensated = (qtool.quantize(source_of(model_type), m, tmp_path / m, **QUICK) for m in ("int4", "gptq"))
    assert compensated.evaluation.kl < 0.8 * plain.evaluation.kl
    assert compensated.output_bytes == plain.output_bytes
    assert all(entry.note for entry in compensated.tensors if entry.quantized)


def test_reusing_finished_parts_of_a_block_changes_no_byte(source_of, tmp_path, monkeypatch):
    job = {"no_eval": True, "device": "cpu", "seq_len": 128, "samples": 64}
    stand_ins = []
    monkeypatch.setattr(
        "qtool.methods.statistics.reuse.returning", lambda value: stand_ins.append(1) or returning(value)
    )
    reusing = qtool.quantize(source_of(), "gptq", tmp_path / "a", **job)
    assert len(stand_ins) >= 2 * 4  # for each block and micro-batch
    stand_ins.clear()
    monkeypatch.setattr(Reuse, "_can_bypass", lambda *args: False)
    assert model_files(qtool.quantize(source_of(), "gptq", tmp_path / "b", **job).files) == model_files(reusing.files)
    assert not stand_ins


def test_with_no_token_to_hold_out_the_data_is_not_trusted():
    result = qtool.quantize_module(nn.Linear(32, 8), "gptq", calibration=[torch.randn(2, 32)])
    assert result.qtool_tensors[0].note.startswith("nearest rounding")
