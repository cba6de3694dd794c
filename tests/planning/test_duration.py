"""The plan's estimate of the time, with the machine's rate held still. Benchmarks show how near it comes."""

import pytest
from small_models import DENSE

from qtool.planning import duration
from qtool.planning.plan import plan_job
from qtool.schema.options import QuantizeOptions


@pytest.fixture
def estimate(source_of, tmp_path, monkeypatch):
    def seconds(rate=1e9, source=None, **flags):
        monkeypatch.setattr(duration, "_product_rate", lambda dtype: rate)
        options = QuantizeOptions(**{"output": tmp_path / "out", "device": "cpu", "no_eval": True} | flags)
        return duration.expected_seconds(plan_job(source or source_of(), options)) - duration.SETUP_SECONDS

    return seconds


def test_it_follows_the_work_and_the_machine(estimate, source_of):
    default = estimate()
    assert estimate(method="int4") < estimate(rounding="nearest") < default < estimate(method="best")
    assert estimate(samples=16) < default < min(estimate(no_eval=False), estimate(bits=4))
    assert estimate(method="best", time_limit="1s") < estimate(method="best")
    assert estimate(rate=2e9) == pytest.approx(default / 2)
    assert estimate(source=source_of(num_hidden_layers=4)) == pytest.approx(2 * default, rel=0.1)


def test_a_plan_shows_it_only_for_models_that_it_knows(command, source_of):
    assert "on this CPU" in command("plan", source_of(), "--device", "cpu").out
    mixture = source_of("mixtral", **DENSE)
    assert command("plan", mixture, "--device", "cpu", "--json").json["expected_seconds"] is None
