"""What makes an evaluation cheap must leave its figures right."""

from collections import Counter

import pytest
import torch
from small_models import ARCHITECTURES, CPU, QUICK, build, opened, save, small_adapter, token_ids
from test_behaviour import WITH_TOOLS, with_template
from tiny_configs import tiny_model
from transformers import AutoModelForCausalLM
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

import qtool
from qtool.evaluation import replies
from qtool.evaluation.evaluate import Workload
from qtool.evaluation.products import FastBlock
from qtool.evaluation.teacher_forcing import Script, ScriptBatches
from qtool.inputs.batches import Inputs
from qtool.model.streaming.blocks import load_blocks
from qtool.model.streaming.store import ActivationStore
from qtool.model.streaming.stream import Stream
from qtool.model.streaming.streamable import runs_in, streamable
from qtool.storage.checkpoint import Checkpoint

SEVERAL_BATCHES = {"device": "cpu", "seq_len": 128, "eval_samples": 8}


@pytest.fixture
def source(tmp_path):
    """A model whose template takes tools, so that it has scripts."""
    model = build(num_hidden_layers=3, max_position_embeddings=256, initializer_range=0.1)
    return with_template(save(model, tmp_path / "source"), WITH_TOOLS)


@pytest.fixture
def reads(source, monkeypatch):
    """Counts the reads of one matrix in each of the source's blocks."""
    counts = Counter()
    read = Checkpoint.read

    def counted(self, name, *args, **options):
        if self.folder == source and name.endswith("up_proj.weight"):
            counts[name] += 1
        return read(self, name, *args, **options)

    monkeypatch.setattr(Checkpoint, "read", counted)
    return counts


@pytest.fixture
def runs(monkeypatch):
    """Lists the product dtype and the batch of every run of a block in an evaluation."""
    seen = []
    run = Workload.run

    def watched(self, block, batch, call):
        seen.append((self.product_dtype, batch))
        return run(self, block, batch, call)

    monkeypatch.setattr(Workload, "run", watched)
    return seen


def test_each_source_block_is_read_once_to_round_once_to_evaluate_and_once_to_reply(source, reads, measurement_cache):
    for output, expected in (("first", 3), ("cached", 2)):
        reads.clear()
        found = qtool.quantize(source, "int4", source.parent / output, **QUICK).evaluation
        assert found.tool_calls and found.replies
        assert list(reads.values()) == [expected] * 3


def test_the_self_checks_read_no_matrix(source, reads):
    skeleton, weights = opened(source)
    probe = {"input_ids": token_ids(1)}
    assert streamable(skeleton, weights, probe, CPU) is skeleton
    assert runs_in(torch.bfloat16, skeleton, weights, probe, CPU)
    assert not reads


def test_the_self_checks_see_a_fault_in_a_late_block(source, monkeypatch):
    forward = LlamaDecoderLayer.forward

    def faulty(self, hidden_states, position_embeddings, **kwargs):
        output = forward(self, hidden_states, position_embeddings=position_embeddings, **kwargs)
        if self.self_attn.layer_idx == 1:
            position_embeddings[0].mul_(0.5)
        return self.mlp(output.float()) if self.self_attn.layer_idx == 2 else output

    monkeypatch.setattr(LlamaDecoderLayer, "forward", faulty)
    skeleton, weights = opened(source)
    probe = {"input_ids": token_ids(1)}
    assert len(streamable(skeleton, weights, probe, CPU).blocks) == 1
    assert not runs_in(torch.bfloat16, skeleton, weights, probe, CPU)


def test_a_second_run_reuses_the_float_side_and_reports_the_same(source, runs, measurement_cache, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("QTOOL_CACHE_SIZE", "0")
        uncached = qtool.quantize(source, "int4", source.parent / "uncached", **SEVERAL_BATCHES).evaluation
    by_both = sum(batch > 0 for _, batch in runs)
    qtool.quantize(source, "int8", source.parent / "other", **SEVERAL_BATCHES)
    runs.clear()
    assert qtool.quantize(source, "int4", source.parent / "cached", **SEVERAL_BATCHES).evaluation == uncached
    assert sum(batch > 0 for _, batch in runs) == by_both / 2 > 0
    for entry in measurement_cache.iterdir():
        entry.write_bytes(entry.read_bytes()[:-1])
    assert qtool.quantize(source, "int4", source.parent / "damaged", **SEVERAL_BATCHES).evaluation == uncached


@pytest.mark.parametrize("change", ["weights", "adapter", "text", "stop token", "reply length"])
def test_nothing_stale_is_reused(change, source, measurement_cache, monkeypatch, tmp_path):
    first = qtool.quantize(source, "int4", tmp_path / "first", **SEVERAL_BATCHES).evaluation
    flags = dict(SEVERAL_BATCHES)
    if change == "weights":
        model = AutoModelForCausalLM.from_pretrained(source)
        model.model.layers[1].mlp.up_proj.weight.data.neg_()
        model.save_pretrained(source)
    elif change == "adapter":
        small_adapter(source, tmp_path / "lora", target_modules=["up_proj"])
        flags["adapter"] = str(tmp_path / "lora")
    elif change == "text":
        flags["eval"] = tmp_path / "own.txt"
        flags["eval"].write_text(" ".join(map(str, range(2000))))
    elif change == "stop token":
        (source / "generation_config.json").write_text(f'{{"eos_token_id": {list(range(512))}}}')
    else:
        monkeypatch.setattr(replies, "REPLY_TOKENS", 8)
    cached = qtool.quantize(source, "int4", tmp_path / "cached", **flags).evaluation
    monkeypatch.setenv("QTOOL_CACHE_SIZE", "0")
    assert first != cached == qtool.quantize(source, "int4", tmp_path / "uncached", **flags).evaluation


@pytest.mark.parametrize("model_type", [*ARCHITECTURES, "mamba2", "lfm2", "mixtral"])
@torch.no_grad()
def test_shared_prefixes_give_the_probabilities_of_each_script_alone(model_type, tmp_path):
    model = (build if model_type in ARCHITECTURES else tiny_model)(model_type)
    skeleton, weights = opened(save(model, tmp_path))
    one, other = (token_ids() % 100).tolist()
    rows = [one[:20] + other[:5], other[:9], one, one[:7], one[:7] + other[:3] + one[10:15]]
    scripts = ScriptBatches([Script(ids, list(enumerate(ids))[1:]) for ids in rows])
    assert len(scripts.prefixes[0].distinct) == 32 + 5 + 9 + 8
    work = Workload(Inputs([], "", None), scripts, torch.float32)
    stream = Stream.start(skeleton, weights, work.batches, ActivationStore())
    for block in load_blocks(skeleton, weights, ""):
        stream.keep_outputs(lambda batch, call, block=block: work.run(FastBlock(block, torch.float32), batch, call))
        stream.move_on()
    for ids, seen in zip(rows, scripts.predictions(stream, stream.head()), strict=True):
        expected = model(torch.tensor([ids])).logits[0].softmax(-1)[range(len(ids) - 1), ids[1:]]
        assert [each.probability for each in seen] == pytest.approx(expected.tolist(), rel=1e-3)


@pytest.mark.parametrize(
    ("method", "spread", "dtypes"),
    [
        ("int4", 0.06, [torch.bfloat16]),
        ("int8", 0.06, [torch.float32]),
        ("int4", 0.01, [torch.bfloat16, torch.float32]),
    ],
)
def test_bf16_is_used_only_where_its_noise_is_far_below_the_kl(method, spread, dtypes, runs, tmp_path, monkeypatch):
    wide = {"hidden_size": 512, "intermediate_size": 512, "tie_word_embeddings": False, "initializer_range": spread}
    source = save(build(**wide), tmp_path / "source")
    found = {}
    for dtype in (torch.float32, torch.bfloat16):
        runs.clear()
        monkeypatch.setattr("qtool.evaluation.products.calibration_dtype", lambda device, dtype=dtype: dtype)
        found[dtype] = qtool.quantize(source, method, tmp_path / str(dtype), **SEVERAL_BATCHES).evaluation.kl
    assert list(dict.fromkeys(dtype for dtype, _ in runs)) == dtypes
    assert found[torch.bfloat16] == pytest.approx(found[torch.float32], rel=0.01 * (dtypes == [torch.bfloat16]))


def test_a_default_run_with_a_budget_loads_each_source_block_five_times_and_samples_it_once(tmp_path, monkeypatch):
    """Forwards, backwards, to round, to evaluate and to reply. The budget also maps each matrix, for a few rows."""
    model = build(num_hidden_layers=3, max_position_embeddings=256, initializer_range=0.1, tie_word_embeddings=True)
    source = with_template(save(model, tmp_path / "source"), WITH_TOOLS)
    loads, read = Counter(), Checkpoint.read

    def counted(self, name, *args, **options):
        loads[name] += self.folder == source and name.endswith("up_proj.weight")
        return read(self, name, *args, **options)

    monkeypatch.setattr(Checkpoint, "read", counted)
    report = qtool.quantize(source, output=tmp_path / "out", format="gguf", max_size="480kB", samples=4, **QUICK)
    assert next(entry.note for entry in report.tensors if "embed_tokens" in entry.name).startswith("GPTQ")
    assert max(loads.values()) <= 5 + 1
