"""Reading the next block in a thread, as for CUDA. A copy stands in for pinned memory."""

import threading

import pytest
import torch
from safetensors.torch import load_file, save_file
from small_models import opened

import qtool
from qtool.model.streaming.blocks import load_blocks


@pytest.fixture
def pinning_threads(monkeypatch):
    threads = []

    def pinned(tensor, device):
        threads.append(threading.current_thread())
        return tensor.clone()

    monkeypatch.setattr("qtool.common.devices.pinned", pinned)
    monkeypatch.setattr("qtool.common.devices.takes_pinned_memory", lambda device: True)
    return threads


@pytest.mark.parametrize("step", [1, -1])
def test_every_block_but_the_first_is_read_once_in_another_thread(step, source_of, pinning_threads):
    source = source_of(num_hidden_layers=3)
    skeleton, weights = opened(source)
    names = skeleton.blocks[::step]
    blocks = list(load_blocks(skeleton, weights, "", names))
    stored = load_file(source / "model.safetensors")
    assert [block.name for block in blocks] == names
    assert all(torch.equal(tensor, stored[key]) for block in blocks for key, tensor in block.tensors.items())
    assert len(pinning_threads) == 2 * len(blocks[0].tensors) and threading.current_thread() not in pinning_threads


def test_a_damaged_block_fails_in_the_caller_when_its_turn_comes(source, pinning_threads):
    tensors = {name: tensor.clone() for name, tensor in load_file(source / "model.safetensors").items()}
    tensors["model.layers.1.mlp.up_proj.weight"][0, 0] = torch.nan
    save_file(tensors, source / "model.safetensors")
    blocks = load_blocks(*opened(source), "")
    next(blocks)
    with pytest.raises(qtool.InputError, match=r"layers\.1\.mlp\.up_proj.*NaN"):
        next(blocks)
    assert pinning_threads


def test_a_cpu_starts_no_thread(source_of, monkeypatch):
    monkeypatch.setattr("qtool.model.streaming.blocks.ThreadPoolExecutor", None)
    assert len(list(load_blocks(*opened(source_of()), ""))) == 2
