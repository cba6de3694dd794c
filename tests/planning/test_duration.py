"""The plan's estimate of the time, with its timings held still. Benchmarks show how near it comes."""

import math
from types import SimpleNamespace

import pytest
from small_models import DENSE

from qtool.pages import phrases
from qtool.planning import duration
from qtool.planning.plan import plan_job
from qtool.schema.options import QuantizeOptions


@pytest.fixture
def estimate(source_of, tmp_path, monkeypatch):
    def seconds(pace=1e-6, source=None, **flags):
        timings = ("for_each_weight", "for_each_weight_and_token", "forward", "for_each_cubed_column")
        monkeypatch.setattr(duration, "_Timings", lambda *given: SimpleNamespace(**dict.fromkeys(timings, pace)))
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


@pytest.fixture
def fixed_clock(monkeypatch):
    """The stages really run, but one batch always takes 32 s, five take 72 s, and planning takes no time."""
    monkeypatch.setattr(duration, "repeat", lambda work, **counts: (work(), [32.0])[1])
    monkeypatch.setattr(duration, "timeit", lambda work, **counts: (work(), 72.0)[1])
    for module in ("run", "forecast"):
        monkeypatch.setattr(f"qtool.jobs.quantize.{module}.time", SimpleNamespace(monotonic=lambda: 0))


def test_a_data_free_plan_scales_the_timed_layer_to_the_model(fixed_clock, command, source_of):
    plan = command("plan", source_of(), "--method", "int4", "--device", "cpu", "--no-eval", "--json").json
    weights = sum(math.prod(entry["shape"]) for entry in plan["tensors"] if entry["quantized"])
    # Each batch takes 10 s, which leaves 22 s for rounding the timed layer of 512 x 512.
    assert plan["expected_seconds"] == math.ceil(duration.SETUP_SECONDS + 22 * weights / 512**2) == 28


@pytest.mark.parametrize("method", ["int4", "awq", "best", "fp8-static", "nvfp4", "w8a8"])
def test_a_plan_prints_the_time_of_the_method_s_own_stages(method, fixed_clock, command, source_of, tmp_path):
    options = QuantizeOptions(method=method, device="cpu", output=tmp_path / "out")
    seconds = math.ceil(duration.expected_seconds(plan_job(source_of(), options)))
    arguments = ("plan", source_of(), "--method", method, "--device", "cpu")
    assert command(*arguments, "--json").json["expected_seconds"] == seconds
    assert f"about {phrases.duration(seconds)} on this CPU" in command(*arguments).out


def test_a_plan_offers_the_three_methods_at_the_times_of_their_own_plans(fixed_clock, command, source_of):
    arguments = ("plan", source_of(), "--device", "cpu", "--no-eval", "--samples", "4", "--seq-len", "32")
    offered = command(*arguments, "--method", "best", "--json").json["expected_seconds_by_method"]
    assert list(offered) == ["fast", "yaqa", "best"]
    for method, seconds in offered.items():
        assert command(*arguments, "--method", method, "--json").json["expected_seconds"] == seconds
    assert f"about {phrases.duration(offered['fast'])}: one pass" in command(*arguments).out
