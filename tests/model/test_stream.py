import os
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from small_models import ARCHITECTURES, CPU, QUICK, build, opened, save, token_ids, weight_bytes
from tiny_configs import tiny_model
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

import qtool
from qtool.model.streaming.spilled import SpilledStore
from qtool.model.streaming.store import ActivationStore
from qtool.model.streaming.stream import Stream
from qtool.model.streaming.streamable import streamable
from qtool.model.structure.skeleton import Skeleton


def next_block(stream):
    return stream.skeleton.load_block(stream.skeleton.blocks[stream.finished], stream.weights, CPU)


def finish(stream, skeleton):
    while stream.finished < len(skeleton.blocks):
        stream.advance(next_block(stream))
    return torch.cat(list(stream.logits(tokens_at_once=20)))


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_the_streamed_forward_equals_the_ordinary_one(model_type, source_of):
    skeleton, weights = opened(source_of(model_type))
    ids = token_ids(3)
    logits = finish(Stream.start(skeleton, weights, ids.split(2), ActivationStore()), skeleton)
    torch.testing.assert_close(logits, build(model_type)(ids).logits.flatten(0, 1), atol=2e-4, rtol=1e-4)
    assert len(streamable(skeleton, weights, {"input_ids": ids[:1]}, CPU).blocks) == 2


def test_blocks_that_share_keys_and_values_give_the_ordinary_logits(tmp_path):
    kinds = {"layer_types": ["sliding_attention", "full_attention"] * 2, "activation_sparsity_pattern": [0.0] * 4}
    sizes = {"vocab_size_per_layer_input": 512, "hidden_size_per_layer_input": 32, "intermediate_size": 128}
    model = build(
        "gemma3n_text", num_hidden_layers=4, num_kv_shared_layers=2, sliding_window=8, head_dim=32, **kinds, **sizes
    )
    skeleton, weights = opened(save(model, tmp_path))
    skeleton = streamable(skeleton, weights, {"input_ids": token_ids(1)}, CPU)
    logits = finish(Stream.start(skeleton, weights, [token_ids()], ActivationStore()), skeleton)
    torch.testing.assert_close(logits, model(token_ids()).logits.flatten(0, 1), atol=2e-4, rtol=1e-4)


def test_a_block_runs_again_and_with_the_gradients_of_the_real_model(source_of):
    skeleton, weights = opened(source_of())
    stream = Stream.start(skeleton, weights, [token_ids()], ActivationStore())
    stream.advance(next_block(stream))
    block, call = next_block(stream), stream.call(0)
    assert torch.equal(block.run(call), block.run(call))

    key = "model.layers.1.self_attn.v_proj.weight"
    block.tensors[key].requires_grad_()
    block.run(call).square().sum().backward()
    model, outputs = build(), []
    model.model.layers[1].register_forward_hook(lambda module, args, output: outputs.append(output))
    model(token_ids())
    outputs[0].square().sum().backward()
    torch.testing.assert_close(block.tensors[key].grad, model.get_parameter(key).grad, atol=1e-3, rtol=1e-3)


@pytest.mark.slow
def test_a_new_process_carries_on_from_a_store_on_disk(source_of, tmp_path):
    folder = source_of("gemma2")
    skeleton, weights = opened(folder)
    on_disk = Stream.start(skeleton, weights, token_ids().split(1), ActivationStore())
    on_disk.advance(next_block(on_disk))
    on_disk.save(tmp_path / "store")
    program = f"""
import torch, test_stream as t
skeleton, weights = t.opened(t.Path({str(folder)!r}))
stream = t.Stream.start(skeleton, weights, t.token_ids().split(1), t.ActivationStore())
stream.restore(t.Path({str(tmp_path / "store")!r}))
assert stream.finished == 1
torch.save(t.finish(stream, skeleton), {str(tmp_path / "logits")!r})
"""
    subprocess.run(
        [sys.executable, "-c", program],
        check=True,
        cwd=Path(__file__).parent,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    )
    unbroken = finish(Stream.start(skeleton, weights, token_ids().split(1), ActivationStore()), skeleton)
    assert torch.equal(torch.load(tmp_path / "logits"), unbroken)


def test_a_run_holds_one_block_of_weights_at_a_time(tmp_path, monkeypatch):
    source = save(build(num_hidden_layers=4), tmp_path / "deep")
    loaded, most = [], []
    load_block = Skeleton.load_block

    def watched(*args, **options):
        block = load_block(*args, **options)
        loaded.extend((block.name, weakref.ref(tensor)) for tensor in block.tensors.values())
        most.append(len({name for name, tensor in loaded if tensor() is not None}))
        return block

    monkeypatch.setattr(Skeleton, "load_block", watched)
    qtool.quantize(source, "awq", tmp_path / "out", samples=2, **QUICK)
    assert len(most) >= 12
    assert max(most) == 1


def test_spilled_activations_give_the_same_result(source_of, tmp_path, monkeypatch):
    held = qtool.quantize(source_of(), "awq", tmp_path / "held", samples=4, **QUICK)
    saved, put = [], SpilledStore.put
    monkeypatch.setattr("qtool.planning.memory.ACTIVATION_SHARE", 0)
    monkeypatch.setattr(
        SpilledStore, "put", lambda *args, **kw: put(*args, **kw) or saved.extend(tmp_path.glob(".*/scratch/*/*"))
    )
    spilled = qtool.quantize(source_of(), "awq", tmp_path / "spilled", samples=4, **QUICK)
    assert saved
    assert spilled.evaluation == held.evaluation
    assert weight_bytes(tmp_path / "spilled") == weight_bytes(tmp_path / "held")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["held", "spilled"]


@pytest.mark.parametrize("method", ["awq", pytest.param("best", marks=pytest.mark.slow)])
def test_blocks_that_talk_through_their_arguments_are_run_together(method, source_of, tmp_path, monkeypatch):
    forward = LlamaDecoderLayer.forward

    def with_side_effect(self, hidden_states, position_embeddings, **kwargs):
        output = forward(self, hidden_states, position_embeddings=position_embeddings, **kwargs)
        position_embeddings[0].mul_(0.5)
        return output

    monkeypatch.setattr(LlamaDecoderLayer, "forward", with_side_effect)
    report = qtool.quantize(source_of(), method, tmp_path / "out", samples=2, **QUICK)
    assert any("cannot run apart" in note for note in report.notes)
    assert 0 < report.evaluation.kl < 0.05
    assert qtool.verify(tmp_path / "out").ok


def test_blocks_that_return_their_own_objects_get_their_gradients_in_memory(tmp_path):
    source = save(tiny_model("reformer"), tmp_path / "source")
    assert qtool.quantize(source, "awq", tmp_path / "out", samples=2, max_kl=1e6, **QUICK).ok


def test_attention_weights_that_a_block_returns_are_not_stored(tmp_path):
    skeleton, weights = opened(save(build("bloom"), tmp_path))
    stream = Stream.start(skeleton, weights, [token_ids()], ActivationStore())
    stream.advance(next_block(stream))
    assert [leaf.shape for leaf in stream.output(0) if leaf is not None] == [(2, 32, 128)]


def test_the_estimate_holds_the_scores_of_eager_attention(tmp_path):
    source = save(build("bloom", max_position_embeddings=4096), tmp_path / "source")
    short, long = (
        qtool.quantize(source, "int4", tmp_path / "out", device="meta", seq_len=length).expected_peak_memory_bytes
        for length in (128, 4096)
    )
    assert long - short > 3 * (4 * 4096 * 4096 * 4)  # three copies, of four heads, in fp32
