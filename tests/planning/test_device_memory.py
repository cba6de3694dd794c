"""A card is stood in for by the CPU, with a stated size or a made-up failure."""

import subprocess
import sys
import time

import psutil
import pytest
import torch
from small_models import CPU, weight_bytes

import qtool
from qtool.common.devices import device_bytes, repeatable
from qtool.methods.cholesky import factorize
from qtool.methods.gptq.algorithm import round_matrix
from qtool.model.block import Block
from qtool.model.streaming.whole import whole_dtype
from qtool.numeric.catalog import named_format
from qtool.planning.memory import footprint
from qtool.planning.plan import plan_job
from qtool.schema.options import QuantizeOptions
from qtool.schema.report import read_report
from qtool.storage.shards import ShardWriter

JOB = {"device": "cpu", "seq_len": 64, "samples": 32, "no_eval": True}


def give_the_device(size, monkeypatch):
    for module in ("memory", "shortages"):
        monkeypatch.setattr(f"qtool.planning.{module}.device_bytes", lambda device: size)


def test_a_card_keeps_the_activations_if_it_can_and_one_too_small_is_refused(source_of, tmp_path, monkeypatch):
    def memory(size):
        give_the_device(size, monkeypatch)
        return plan_job(source_of(), QuantizeOptions(method="gptq", **JOB)).execution.memory

    working = memory(10**11).working_bytes
    assert (memory(10**11).stays_on_device, memory(working).stays_on_device) == (True, False)
    give_the_device(working // 2, monkeypatch)
    with pytest.raises(qtool.MachineError, match=r"of memory on cpu.*another --device"):
        qtool.quantize(source_of(), "gptq", tmp_path / "out", **JOB)


MANY_TOKENS = JOB | {"method": "gptq", "seq_len": 128, "samples": 256}


def test_micro_batches_grow_with_the_free_memory_and_the_data(source_of, monkeypatch):
    def memory(size, **changes):
        give_the_device(size, monkeypatch)
        return plan_job(source_of(), QuantizeOptions(**MANY_TOKENS | changes)).execution.memory

    on_a_cpu = memory(None)
    assert on_a_cpu.micro_batch_tokens == memory(on_a_cpu.working_bytes).micro_batch_tokens == 2048
    assert [memory(10**11, samples=count).micro_batch_tokens for count in (128, 256, 512)] == [2048, 4096, 8192]
    assert memory(10**11).working_bytes > on_a_cpu.working_bytes


@pytest.mark.parametrize(
    "error", [KeyboardInterrupt(), torch.OutOfMemoryError("CUDA out of memory")], ids=["resumed", "halved"]
)
def test_a_run_keeps_its_micro_batch_until_memory_runs_out(error, source_of, tmp_path, monkeypatch):
    source = source_of(hidden_size=64, intermediate_size=32)
    job = MANY_TOKENS | {"format": "qtool"}
    run = Block.run_once
    write = ShardWriter.write
    sizes = []
    errors = [error]

    def watched(self, call):
        sizes.extend([call.args[0].shape[:2].numel()] if "layers" in self.name else [])
        return run(self, call)

    def failing(self, name, tensor):
        if "layers.1" in name and errors:
            assert max(sizes) == 4096
            sizes.clear()
            raise errors.pop()
        write(self, name, tensor)

    give_the_device(10**11, monkeypatch)
    monkeypatch.setattr(Block, "run_once", watched)
    monkeypatch.setattr(ShardWriter, "write", failing)
    if isinstance(error, torch.OutOfMemoryError):
        assert qtool.quantize(source, output=tmp_path / "out", **job).run.micro_batch_tokens == max(sizes) == 2048
        return
    with pytest.raises(KeyboardInterrupt):
        qtool.quantize(source, output=tmp_path / "out", **job)
    qtool.quantize(source, output=tmp_path / "unbroken", **job)
    give_the_device(None, monkeypatch)
    assert qtool.quantize(source, output=tmp_path / "out", **job).run.micro_batch_tokens == 4096
    assert weight_bytes(tmp_path / "out") == weight_bytes(tmp_path / "unbroken")


MPS_ERROR = RuntimeError("MPS backend out of memory (MPS allocated: 9.00 GB)")


@pytest.mark.parametrize(
    ("error", "flags", "tokens"),
    [
        (torch.OutOfMemoryError("CUDA out of memory"), {"method": "gptq", "seq_len": 2048, "samples": 2}, 512),
        (MPS_ERROR, {"method": "awq", "seq_len": 64, "samples": 8}, 128),
    ],
)
def test_when_memory_runs_out_the_run_goes_on_from_that_block(error, flags, tokens, source_of, tmp_path, monkeypatch):
    source, job = source_of(max_position_embeddings=2048), JOB | flags
    whole = qtool.quantize(source, output=tmp_path / "whole", **job)
    run, write, written, most = Block.run_once, ShardWriter.write, [], 32

    def cramped(self, call):
        is_calibrating = "layers.0" in "".join(written)
        if "layers.1" in self.name and is_calibrating and call.args[0].shape[:2].numel() > most:
            raise error
        return run(self, call)

    monkeypatch.setattr(Block, "run_once", cramped)
    monkeypatch.setattr(
        ShardWriter, "write", lambda self, name, tensor: written.append(name) or write(self, name, tensor)
    )
    with pytest.raises(qtool.MachineError, match="Out of memory"):
        qtool.quantize(source, output=tmp_path / "out", **job)
    most = tokens
    report = qtool.quantize(source, output=tmp_path / "out", **job)
    assert (report.run.micro_batch_tokens, "ran out of memory" in "".join(report.notes)) == (tokens, True)
    assert written.count("model.layers.0.mlp.up_proj.weight_packed") == 1
    monkeypatch.undo()
    kls = [qtool.verify(each.output, eval_samples=32, seq_len=64).evaluation.kl for each in (whole, report)]
    assert kls[1] < 1.15 * kls[0]


def test_a_card_s_estimate_has_fp32_attention_scores_and_replies_in_bf16(source_of, monkeypatch):
    monkeypatch.setattr("torch.cuda.mem_get_info", lambda device: (3 * 10**10, 8 * 10**10))
    monkeypatch.setattr("torch.cuda.memory_reserved", lambda device: 0)
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda device: (9, 0))
    card, length = torch.device("cuda"), 2048
    options = QuantizeOptions(method="int4", device="cpu", seq_len=length, eval_samples=1)
    plan = plan_job(source_of(max_position_embeddings=length, num_attention_heads=32), options)
    on_cpu, on_card = (footprint(plan.manifests, plan.recipe, plan.data, each, torch.bfloat16) for each in (CPU, card))
    assert on_card.working_bytes > 32 * length**2 * 4 > on_cpu.working_bytes
    block_bytes = 4 * sum(each.numel() for each in plan.model.outline.model.model.layers[0].parameters())
    assert on_card.peak_bytes - on_cpu.peak_bytes > on_card.staging_bytes >= 2 * block_bytes > on_cpu.staging_bytes
    assert (device_bytes(card), whole_dtype(card)) == (3 * 10**10, torch.bfloat16)


def test_a_card_is_asked_for_deterministic_kernels_while_a_job_runs(source_of, tmp_path, monkeypatch):
    seen, write = set(), ShardWriter.write
    monkeypatch.setattr("qtool.jobs.quantize.run.repeatable", lambda device: repeatable(torch.device("cuda")))
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    monkeypatch.setattr(
        ShardWriter, "write", lambda *given: seen.add(torch.are_deterministic_algorithms_enabled()) or write(*given)
    )
    qtool.quantize(source_of(), "awq", tmp_path / "out", **JOB | {"samples": 4})
    assert (seen, torch.are_deterministic_algorithms_enabled()) == ({True}, False)


def test_gptq_is_right_where_a_solve_ignores_a_slice_s_offset(monkeypatch):
    weight, inputs, solve = torch.randn(8, 640), torch.randn(1280, 640), torch.linalg.solve_triangular

    def rounded():
        factor = factorize(inputs.T @ inputs, 0.01)  # of two blocks, so that a solve takes a slice from within
        return round_matrix(weight + factor.solve(weight[None])[0], factor, named_format("int4", group_size=32)).codes

    def as_on_mps(*tensors, **options):
        return solve(*(each.as_strided(each.shape, each.stride(), 0) for each in tensors), **options)

    expected = rounded()
    monkeypatch.setattr("torch.linalg.solve_triangular", as_on_mps)
    monkeypatch.setattr(torch.Tensor, "is_mps", True)
    assert torch.equal(rounded(), expected)


def test_activations_that_spill_count_in_the_room_on_disk(source_of, tmp_path, monkeypatch):
    monkeypatch.setattr("qtool.planning.memory.ACTIVATION_SHARE", 0)
    monkeypatch.setattr("qtool.planning.shortages.free_bytes", lambda output: 2 * 10**6)  # enough for the weights
    with pytest.raises(qtool.MachineError, match="its disk has 2 MB"):
        qtool.quantize(source_of(), "gptq", tmp_path / "out", **JOB)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["--no-eval"], ["--eval-samples=2", "--seq-len=128"]])
def test_the_plan_covers_the_peak_of_a_gguf_with_a_large_vocabulary(flags, source_of, tmp_path):
    source = source_of("llama", torch.bfloat16, vocab_size=500_000, tie_word_embeddings=False)
    command = [sys.executable, "-m", "qtool", "quantize", source, "--method=int4", "--format=gguf", "--json", *flags]
    with psutil.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL) as process:
        peak = 0
        while process.poll() is None:
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.01)
    assert 10**9 < peak < read_report(tmp_path / "out").expected_peak_memory_bytes
