"""Every pair of choices, among model, method, layout and options, is refused in the plan or gives the right logits.

It takes some minutes: `tests/run tests/slow/combinations.py`.
"""

import itertools
import random

import pytest
import torch
from small_models import CPU, save, token_ids
from tiny_configs import tiny_model
from transformers import AutoModelForCausalLM

import qtool
from qtool.model.streaming.whole import whole_model
from qtool.outputs.written import Written
from qtool.schema.recipe import shipped_recipes

CHOICES = {
    "family": ["llama", "qwen3_moe"],
    "method": [name for name in shipped_recipes() if not name.startswith("embedding")],
    "format": ["auto", "compressed-tensors", "awq", "bitsandbytes", "gguf", "gptq", "mlx", "qtool"],
    "rounding": [None, "nearest", "compensated"],
    "kv_cache": [None, "fp8"],
    "tensor_parallel": [1, 2],
    "skip": [None, "o_proj"],
}


def pairwise(choices):
    """Few cases, which between them have every pair of values."""
    cases = list(itertools.product(*choices.values()))
    random.Random(0).shuffle(cases)
    pairs = {case: set(itertools.combinations(enumerate(case), 2)) for case in cases}
    left = set().union(*pairs.values())
    while left:
        best = max(cases, key=lambda case: len(pairs[case] & left))
        left -= pairs[best]
        yield dict(zip(choices, best, strict=True))


# A refusal hides the other pairs of its case, so the layout that refuses least gets a round of its own.
CASES = [*pairwise(CHOICES), *pairwise(CHOICES | {"format": ["auto"]})]


def distance(found, expected):
    return float((found - expected).norm())


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return {name: save(tiny_model(name), tmp_path_factory.mktemp(name), torch.bfloat16) for name in CHOICES["family"]}


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case.values())))
@torch.no_grad()
def test_it_is_refused_in_the_plan_or_right(case, sources, tmp_path):
    source, flags = sources[case["family"]], {key: value for key, value in case.items() if key != "family"}
    flags |= {"output": tmp_path, "samples": 4, "seq_len": 32, "no_eval": True}
    try:
        qtool.quantize(source, device="meta", **flags)
    except qtool.InputError as refusal:
        pytest.skip(f"refused: {refusal}")
    report, ids = qtool.quantize(source, device="cpu", **flags), token_ids()
    written = Written.open(tmp_path)
    evaluated = whole_model(written.outline, written.weights, tmp_path, CPU)(ids).logits
    exact = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)(ids).logits
    assert distance(evaluated, exact) < 0.5 * exact.norm()
    assert distance(qtool.load(tmp_path).float()(ids).logits, evaluated) < 0.3 * distance(evaluated, exact)
    claims = report.runs_on["transformers"].claims if "transformers" in report.runs_on else []
    if claims and claims[0].basis == "tested" and report.format != "gguf":  # which has tests of its own
        stock, info = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16, output_loading_info=True)
        assert not info["missing_keys"]
        stock(ids)  # unpacks, which for some schemes works only in bfloat16
        found = torch.nn.Module.float(stock)(ids).logits
        # Weights unpacked in bfloat16 move some inputs to another level, so allow a share of the scheme's own error.
        assert distance(found, evaluated) < 0.75 * distance(evaluated, exact) + 0.01 * exact.norm()
