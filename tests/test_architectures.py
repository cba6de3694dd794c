"""The sweep's checks on the dozen architectures that differ the most."""

import pytest
from sweep import sweep

EXPECTED = {
    "bloom": "passes",
    "falcon": "passes",
    "gemma3": "passes",
    "gemma3n_text": "passes",
    "gpt_neox": "passes",
    "olmo2": "passes",
    "deepseek_v3": "passes",
    "mixtral": "passes",
    "qwen3_next": "passes",
    "mamba": "passes",
    "gpt_oss": "fallback",
    "gpt2": "fallback",
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return sweep(EXPECTED, tmp_path_factory.mktemp("sweep"))


@pytest.mark.parametrize("model_type", EXPECTED)
def test_the_four_checks_hold(model_type, outcomes):
    assert outcomes[model_type].status == EXPECTED[model_type], outcomes[model_type].reasons
