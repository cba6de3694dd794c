"""`qtool.load` and `qtool generate` run what was written."""

import pytest
import torch
from small_models import QUICK, build, token_ids, tokenizer
from transformers import AutoModelForCausalLM

import qtool
from qtool.outputs.written import Written

CASES = {
    "compressed-tensors": ("llama", {}, {"method": "int4"}),
    "int8": ("llama", {}, {"method": "int8"}),
    "fp8-block": ("llama", {}, {"method": "fp8-block", "format": "qtool"}),
    "awq-layout": ("llama", {}, {"method": "awq", "format": "awq", "samples": 2}),
    "bitsandbytes": ("gpt2", {}, {"method": "nf4-double"}),
    "fp6": ("llama", {}, {"method": "fp6"}),
    "fp12": ("opt", {}, {"method": "fp12"}),
    "fp8-480": ("phi3", {}, {"method": "fp8-480"}),
    "ragged": ("llama", {"intermediate_size": 200}, {"method": "awq", "samples": 2}),
    "tied-embedding": ("llama", {}, {"method": "embedding-int8"}),
    "scaled-embedding": ("gemma2", {}, {"method": "embedding-int4"}),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.mostly_slow
def test_load_keeps_weights_packed_and_gives_the_logits_that_were_evaluated(case, source_of, tmp_path):
    model_type, changes, flags = CASES[case]
    report = qtool.quantize(source_of(model_type, **changes), output=tmp_path, **flags, **QUICK)
    assert report.ok and qtool.verify(tmp_path).ok
    loaded, written, twin = qtool.load(tmp_path), Written.open(tmp_path), build(model_type, **changes)
    float_logits = twin(token_ids()).logits
    twin.load_state_dict({key: written.weights(key) for key in written.outline.stored})
    logits = loaded(token_ids()).logits
    torch.testing.assert_close(logits, twin(token_ids()).logits, atol=1e-3, rtol=1e-3)
    assert (logits - float_logits).norm() < 0.5 * float_logits.norm()
    assert sum(tensor.nbytes for tensor in (*loaded.parameters(), *loaded.buffers())) < 1.15 * report.output_bytes


def test_generate_gives_the_reply_of_stock_transformers(command, result):
    turn = tokenizer().apply_chat_template([{"role": "user", "content": "Hello"}], return_tensors="pt").input_ids
    stock = AutoModelForCausalLM.from_pretrained(result).generate(turn, max_new_tokens=6, do_sample=False)
    reply = tokenizer().decode(stock[0, turn.shape[1] :], skip_special_tokens=True)
    shown = command("generate", result, "Hello", "--max-new-tokens", 6)
    assert reply.strip()
    assert (shown.code, shown.out.strip()) == (0, reply.strip())


def test_generate_shows_the_float_reply_beside_it(command, result, source_of):
    shown = command("generate", result, "Hello", "--against", source_of(), "--max-new-tokens", 4)
    titles, replies = shown.out.splitlines()[:2]
    assert titles.index("quantized:") < (middle := titles.index("float:"))
    assert replies[:middle].strip() and replies[middle:].strip()
    assert command("generate", result, "word " * 200).code == 2


def test_a_folder_of_the_first_release_is_a_causal_model_whatever_its_config_names(result):
    expected = qtool.load(result)(token_ids()).logits
    for file, old, new in (
        ("config", "CausalLM", "SequenceClassification"),
        ("qtool-report", qtool.__version__, "0.1.0"),
    ):
        (result / f"{file}.json").write_text((result / f"{file}.json").read_text().replace(f'{old}"', f'{new}"'))
    assert torch.equal(qtool.load(result)(token_ids()).logits, expected)
