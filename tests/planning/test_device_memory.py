"""A card is stood in for by the CPU, with a stated size or a made-up failure."""

import pytest
import torch
from small_models import weight_bytes

import qtool
from qtool.model.block import Block
from qtool.planning.plan import plan_job
from qtool.schema.options import QuantizeOptions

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


@pytest.mark.slow
def test_when_memory_runs_out_the_batch_is_halved_until_it_is_one_window(source_of, tmp_path, monkeypatch):
    run, most = Block.run_once, 512

    def cramped(self, call):
        if "layers.1" in self.name and call.args[0].shape[:2].numel() > most:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return run(self, call)

    monkeypatch.setattr(Block, "run_once", cramped)
    monkeypatch.setattr("qtool.planning.settle.runs_in", lambda *given: True)
    report = qtool.quantize(source_of(), "gptq", tmp_path / "out", **JOB)
    assert (report.run.micro_batch_tokens, "ran out of memory" in "".join(report.notes)) == (512, True)
    assert weight_bytes(tmp_path / "out") and qtool.verify(tmp_path / "out", eval_samples=2, seq_len=64).ok
    most = 32
    with pytest.raises(qtool.MachineError, match="Out of memory"):
        qtool.quantize(source_of(), "gptq", tmp_path / "none", **JOB)
