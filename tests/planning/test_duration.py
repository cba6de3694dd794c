"""The plan's estimate of the time, with its timings held still. Benchmarks show how near it comes."""

from types import SimpleNamespace

import pytest
from small_models import DENSE

from qtool.planning import duration
from qtool.planning.plan import plan_job
from qtool.schema.options import QuantizeOptions


@pytest.fixture
def estimate(source_of, tmp_path, monkeypatch):
    def seconds(pace=1e-6, source=None, **flags):
        timings = ("for_each_weight", "for_each_weight_and_token", "forward", "for_each_cubed_column")
        monkeypatch.setattr(duration, "_Piece", lambda *given: SimpleNamespace(**dict.fromkeys(timings, pace)))
        options = QuantizeOptions(**{"output": tmp_path / "out", "device": "cpu", "no_eval": True} | flags)
        return duration.expected_seconds(plan_job(source or source_of(), options)) - duration.SETUP_SECONDS

    return seconds


def test_it_follows_the_work_and_the_machine(estimate, source_of):
    default = estimate()
    assert estimate(method="int4") < estimate(method="awq", rounding="nearest") < default < estimate(method="best")
    assert estimate(samples=16) < default < min(estimate(no_eval=False), estimate(bits=4))
    assert estimate(method="best", time_limit="1s") < estimate(method="best")
    assert estimate(pace=2e-6) == pytest.approx(2 * default)
    assert estimate(source=source_of(num_hidden_layers=4)) == pytest.approx(2 * default, rel=0.1)


def test_a_token_is_charged_only_for_the_experts_that_it_goes_through(estimate, source_of):
    few, many, busy = (
        estimate(source=source_of("mixtral", **DENSE, num_local_experts=count, num_experts_per_tok=chosen))
        for count, chosen in ((4, 1), (8, 1), (4, 4))
    )
    assert few < many < 1.1 * few and busy > 2 * few


@pytest.mark.parametrize("method", ["int4", "awq", "best", "fp8-static", "nvfp4", "w8a8"])
def test_a_plan_times_the_method_s_own_stages(method, command, source_of):
    assert "on this CPU" in command("plan", source_of(), "--method", method, "--device", "cpu").out
