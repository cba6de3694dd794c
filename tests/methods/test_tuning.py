import pytest
import torch
from small_models import QUICK
from torch import nn
from transformers import AutoModelForCausalLM

import qtool
from qtool.methods.descent.tuning import _Matrix
from qtool.numeric.catalog import named_format


def tuned(module, scheme, calibration, folder, steps=60):
    (folder / "r.yaml").write_text(f"{{scheme: {scheme}, rounding: compensated, tuning_steps: {steps}}}")
    return qtool.quantize_module(module, recipe=folder / "r.yaml", calibration=calibration)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 4))


@pytest.mark.parametrize("scheme", ["{type: int3}", "{type: int2, symmetric: true}", "{type: nf4}", "{type: fp6}"])
def test_tuning_lowers_the_error_on_new_inputs(scheme, tmp_path):
    module = network()
    seen, unseen = torch.randn(8, 1000, 32).unbind(), torch.randn(4000, 32)
    without, after = (qtool.compare(module, tuned(module, scheme, seen, tmp_path, n), unseen).mse for n in (0, 60))
    assert after < 0.9 * without


@pytest.mark.parametrize(
    ("name", "options"),
    [("int4", {"group_size": 32}), ("nf4", {"group_size": 32}), ("fp8", {"group_size": 32, "group_rows": 8})],
)
def test_what_is_stored_is_what_was_tuned(name, options):
    torch.manual_seed(0)
    start = named_format(name, **options).quantize(torch.randn(20, 70))
    matrix = _Matrix(start)
    torch.testing.assert_close(matrix.weight(), start.decode())
    with torch.no_grad():
        matrix.shifts.normal_()
        matrix.gains.uniform_(0.9, 1.1)
        torch.testing.assert_close(matrix.settled().decode(), matrix.weight())


def test_tuning_that_only_learns_its_inputs_by_heart_is_undone(tmp_path, monkeypatch):
    monkeypatch.setattr("qtool.methods.descent.tuning._SHIFT_RATE", 3.0)
    monkeypatch.setattr("qtool.methods.descent.tuning._SHIFT_DECAY", 0.0)
    module, seen = network(), [torch.randn(40, 32)]
    plain, result = (tuned(module, "{type: int4}", seen, tmp_path, steps) for steps in (0, 30))
    torch.testing.assert_close(result.state_dict(), plain.state_dict(), atol=0, rtol=0)
    assert all("not tuned" in entry.note for entry in result.qtool_tensors if entry.quantized)


@pytest.mark.filterwarnings("ignore::UserWarning:torch")
@pytest.mark.parametrize(
    "last_step",
    [torch.Tensor.detach, lambda x: x.sigmoid().mul_(2), lambda x: torch.from_numpy(x.numpy()), lambda x: x // 0.01],
    ids=["detached", "in place", "numpy", "no derivative"],
)
def test_a_module_with_no_gradient_is_rounded_and_warns(last_step):
    class Opaque(nn.Sequential):
        def forward(self, inputs):
            return last_step(super().forward(inputs))

    with pytest.warns(qtool.QtoolWarning) as warned:
        result = qtool.quantize_module(Opaque(nn.Linear(32, 8)), "best", calibration=[torch.randn(400, 32)])
    said = "".join(str(each.message) for each in warned)
    assert result.qtool_tensors[0].quantized
    assert "not tuned" in said


@pytest.mark.parametrize("step", ["qtool.methods.descent.tuning._descend", "qtool.methods.fisher.output_hessians.Gram"])
@pytest.mark.mostly_slow
@pytest.mark.usefixtures("tuned_at_any_bits")
def test_any_other_error_in_a_refinement_stops_the_run(step, source_of, tmp_path, monkeypatch):
    def fail(*arguments):
        raise RuntimeError("The size of tensor a must match the size of tensor b")

    monkeypatch.setattr(step, fail)
    with pytest.raises(RuntimeError, match="size of tensor"):
        qtool.quantize(source_of(), "best", tmp_path / "out", samples=4, **QUICK)


@pytest.mark.slow
def test_best_beats_the_default_in_the_same_layout(source_of, tmp_path):
    default, best = (
        qtool.quantize(source_of(), m, tmp_path / m, **QUICK | {"seq_len": 128, "samples": 256})
        for m in ("awq", "best")
    )
    assert best.evaluation.kl < default.evaluation.kl
    assert best.output_bytes == default.output_bytes
    _, info = AutoModelForCausalLM.from_pretrained(tmp_path / "best", output_loading_info=True)
    assert not info["missing_keys"]


@pytest.mark.slow
def test_a_coarsely_rounded_block_keeps_its_tuning(source_of, tmp_path):
    (tmp_path / "r.yaml").write_text("{scheme: {type: int2}, rounding: compensated, tuning_steps: 30}")
    flags = QUICK | {"seq_len": 128, "samples": 128}
    report = qtool.quantize(source_of(), output=tmp_path / "out", recipe=tmp_path / "r.yaml", **flags)
    assert any("; tuned" in entry.note for entry in report.tensors if entry.quantized)


def test_tuning_after_nearest_rounding_is_refused(source_of, command):
    run = command("plan", source_of(), "--method", "best", "--rounding", "nearest")
    assert run.code == 2
    assert "compensated" in run.err


def test_with_a_guide_only_blocks_below_four_bits_are_tuned(source_of, tmp_path):
    rules = "rules: [{match: layers.1.mlp.down_proj, scheme: {type: int3}}]"
    steps = "rounding: compensated, guide_windows: 2, tuning_steps: 2"
    (tmp_path / "r.yaml").write_text(f"{{scheme: {{type: int4}}, {rules}, {steps}}}")
    report = qtool.quantize(source_of(), output=tmp_path / "out", recipe=tmp_path / "r.yaml", samples=4, **QUICK)
    passed_over = {entry.name.split(".")[2] for entry in report.tensors if "at these bits" in (entry.note or "")}
    assert passed_over == {"0"}
