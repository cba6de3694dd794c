"""The programs in examples/, on a small model. The sharded bags' is run beside the tests of sharding."""

import json
import runpy
import sys
from pathlib import Path

import pytest

from qtool.inputs.builtin import builtin_text

EXAMPLES = Path(__file__).parents[2] / "examples"
PRINTED = {
    "for_transformers": "The sky is blue because",
    "for_vllm": "vllm serve out-vllm",
    "for_llama_cpp": "llama-cli -m out-gguf/",
    "for_mlx": "--model out-mlx",
    "fit_a_size": "layers in int3",
    "own_data": "starting with: 'A private",
    "check_a_result": "quality: passed",
}


def test_every_example_is_run():
    assert {path.stem for path in EXAMPLES.glob("*.py")} == {*PRINTED, "shard_bags"}


@pytest.mark.parametrize("name", PRINTED)
def test_an_example_does_what_it_says(name, source_of, shared_result, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("own.jsonl").write_text(json.dumps({"text": "A private text. " + builtin_text("calibration")[:4000]}))
    given = shared_result if name == "check_a_result" else source_of()
    monkeypatch.setattr(sys, "argv", [name, str(given), "own.jsonl"])
    runpy.run_path(str(EXAMPLES / f"{name}.py"))
    assert PRINTED[name] in capsys.readouterr().out
