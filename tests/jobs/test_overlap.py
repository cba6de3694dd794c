"""Reading and writing that go on beside the computing."""

import errno
import os
import re
import threading

import pytest
from safetensors.torch import load_file

import qtool
from qtool import MachineError
from qtool.jobs.quantize import journal
from qtool.storage.shards import ShardWriter

JOB = {"device": "cpu", "samples": 2, "seq_len": 32, "no_eval": True}


@pytest.mark.parametrize("method", ["int4", "gptq"])
def test_a_block_is_rounded_while_the_one_before_goes_to_the_disk(method, source_of, tmp_path, monkeypatch):
    next_block_written, waits = threading.Event(), []
    write, flush_tree = ShardWriter.write, journal.flush_tree

    def watched(self, name, tensor):
        write(self, name, tensor)
        if "layers.1." in name:
            next_block_written.set()

    def slow_disk(folder):
        waits.append(next_block_written.wait(20))
        flush_tree(folder)

    monkeypatch.setattr(ShardWriter, "write", watched)
    monkeypatch.setattr(journal, "flush_tree", slow_disk)
    qtool.quantize(source_of(), method, tmp_path / "out", **JOB)
    assert waits[0]


@pytest.mark.parametrize("failing", ["record-1", "record-3"])
def test_a_fault_in_any_record_stops_the_run(failing, source_of, tmp_path, monkeypatch):
    def broken_disk(folder):
        if folder.name == failing:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(journal, "flush_tree", broken_disk)
    with pytest.raises(MachineError, match="No space left"):
        qtool.quantize(source_of(), "int4", tmp_path / "out", **JOB)
    assert not (tmp_path / "out").exists()


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="this system takes no advice on what will be read")
@pytest.mark.parametrize("method", ["int4", "gptq"])
def test_the_system_is_told_of_the_bytes_of_each_block_after_the_first(method, source_of, tmp_path, monkeypatch):
    advised = []
    monkeypatch.setattr(os, "posix_fadvise", lambda file, start, size, _: advised.append(os.pread(file, size, start)))
    source = source_of(num_hidden_layers=3)
    qtool.quantize(source, method, tmp_path / "out", **JOB)
    tensors = sorted(load_file(source / "model.safetensors").items())
    later_blocks = [tensor.numpy().tobytes() for name, tensor in tensors if re.search(r"layers\.[12]\.", name)]
    passes = len(advised) // len(later_blocks)
    assert passes >= 1 and advised == later_blocks * passes
