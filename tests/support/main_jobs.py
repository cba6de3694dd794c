"""The jobs that most users run, on tiny models, for comparing a device's result with the CPU's."""

from itertools import product

import pytest
from small_models import WIDE

MAIN_JOBS = [
    ", ".join(each) for each in product(["fast", "default"], ["gguf", "compressed-tensors"], ["dense", "experts"])
]

_EXPERTS = {
    "hidden_size": 256,
    "head_dim": 32,
    "num_key_value_heads": 2,
    "moe_intermediate_size": 256,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "norm_topk_prob": True,
}


def main_job(case, source_of):
    """Returns the float model's folder and the flags of one of `MAIN_JOBS`, for a CPU."""
    method, layout, blocks = case.split(", ")
    flags = {"device": "cpu", "seq_len": 64, "samples": 16, "eval_samples": 16}
    flags |= {"gguf_type": "Q4_K_M"} if layout == "gguf" else {"format": layout}
    flags |= {} if method == "default" else {"method": method}
    return source_of(**WIDE) if blocks == "dense" else source_of("qwen3_moe", **_EXPERTS), flags


def assert_equal_within_noise(found, expected):
    """One calibration window more or less moves the KL by 11% and the error by 4%. RTN raises both by over 30%."""
    assert found.evaluation.blocks[-1].error == pytest.approx(expected.evaluation.blocks[-1].error, rel=0.1)
    assert found.evaluation.kl == pytest.approx(expected.evaluation.kl, rel=0.25)
