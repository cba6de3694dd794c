import copy
import itertools
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import qtool

METHODS = ["embedding-int8", "embedding-int4"]


def unpacked_by_torch(table):
    """The table as torch's own FBGEMM unpacker reads our rows."""
    operators = torch.ops.quantized
    unpack = operators.embedding_bag_byte_unpack if table.format.bits == 8 else operators.embedding_bag_4bit_unpack
    return unpack(table.fused)[:, : table.embedding_dim]


@pytest.mark.parametrize(("method", "kind"), [("embedding-int8", "byte"), ("embedding-int4", "4bit")])
def test_rows_are_fbgemms_and_no_less_accurate(method, kind):
    torch.manual_seed(0)
    table = nn.Embedding(200, 64)
    weight, ours = table.weight.detach(), qtool.quantize_module(table, method)
    pack, unpack = (getattr(torch.ops.quantized, f"embedding_bag_{kind}_{step}") for step in ("prepack", "unpack"))
    assert ours.fused.shape == pack(weight).shape
    assert (unpacked_by_torch(ours) - weight).norm() <= 1.001 * (unpack(pack(weight)) - weight).norm()
    indices = torch.randint(200, (3, 4), dtype=torch.int32)
    torch.testing.assert_close(ours(indices), unpacked_by_torch(ours)[indices])


@pytest.mark.parametrize("width", [1, 7, 64])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("method", [*METHODS, "fp6"])
def test_bags_pool_as_torchs_do(method, mode, width, tmp_path):
    flags = {"method": method}
    if method == "fp6":  # not a row format, so it takes the path that a GPU does
        (tmp_path / "r.yaml").write_text("{layers: embedding, scheme: {type: fp6}}")
        flags = {"recipe": tmp_path / "r.yaml"}
    torch.manual_seed(0)
    lengths = torch.tensor([0, 3, 0, 1, 2, 9, 0])
    for padding_idx, last, dtype in itertools.product([None, 2], [False, True], [torch.int32, torch.int64]):
        bag = nn.EmbeddingBag(6, width, mode=mode, padding_idx=padding_idx, include_last_offset=last)
        ours = qtool.quantize_module(bag, **flags)
        bag.weight.data = ours.decode() if method == "fp6" else unpacked_by_torch(ours).contiguous()
        indices = torch.randint(6, (15,), dtype=dtype)
        indices[3] = 2  # a bag of padding alone
        offsets = nn.functional.pad(lengths.cumsum(0), (1, 0 if last else -1)).to(dtype)
        requests = [(indices, offsets), (indices[:0], offsets * 0), (indices.view(5, 3),)]
        requests += [(indices, offsets, torch.randn(15))] * (mode == "sum")
        for request in requests:
            torch.testing.assert_close(ours(*request), bag(*request), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("method", METHODS)
def test_tables_in_bf16_move_copy_and_save(method, tmp_path):
    torch.manual_seed(0)
    table, indices = nn.Embedding(9, 5, padding_idx=0, dtype=torch.bfloat16), torch.arange(9)
    table.weight.data[1] = 3
    ours = qtool.quantize_module(table, method)
    assert ours(indices).dtype == torch.bfloat16
    assert torch.equal(ours(indices)[:2], table.weight[:2])
    save_file(ours.state_dict(), tmp_path / "state")
    restored = qtool.quantize_module(nn.Embedding(9, 5, dtype=torch.bfloat16), method)
    restored.load_state_dict(load_file(tmp_path / "state"))
    assert torch.equal(restored(indices), ours(indices))
    assert torch.equal(copy.deepcopy(ours).float()(indices).bfloat16(), ours(indices))


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (([5], [0]), "Index 5"),
        (([-1], [0]), "Index -1"),
        (([1, 2], [0, 3]), "offsets must"),
        (([1, 2], [0, 2, 1]), "offsets must"),
        (([1.0], [0]), "int32 or int64"),
        (([1], [0], [1.0, 2.0]), "per-sample weights"),
    ],
)
def test_bad_requests_never_reach_the_kernel(request_, message):
    bag = qtool.quantize_module(nn.EmbeddingBag(5, 4, mode="sum"), "embedding-int8")
    with pytest.raises(qtool.InputError, match=message):
        bag(*map(torch.tensor, request_))


def test_values_beyond_fp16_are_refused_in_4_bits():
    with pytest.raises(qtool.InputError, match="more bits"):
        qtool.quantize_module(nn.Embedding.from_pretrained(torch.full((2, 2), 1e6)), "embedding-int4")


@pytest.mark.skipif(sys.platform != "linux", reason="FBGEMM is installed on Linux only")
@pytest.mark.parametrize("weighted", [False, True])
def test_a_torchrec_collection_is_quantized_and_sharded(weighted):
    from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType

    torch.manual_seed(0)
    pooling = PoolingType.SUM if weighted else PoolingType.MEAN
    tables = [EmbeddingBagConfig(50, 16, name, feature_names=[name], pooling=pooling) for name in ("user", "item")]
    collection = EmbeddingBagCollection(tables, is_weighted=weighted)
    features = KeyedJaggedTensor.from_lengths_sync(
        ["user", "item"], torch.randint(50, (8,)), torch.tensor([2, 0, 1, 1, 3, 1]), torch.rand(8) if weighted else None
    )
    ours = qtool.quantize_module(collection, "embedding-int8")
    expected, found = collection(features), ours(features)
    assert not list(ours.parameters())
    assert 0 < (found.values() - expected.values()).norm() < 0.01 * expected.values().norm()
    item = features["item"]
    request = (item.values(), item.offsets(), item.weights_or_none())
    assert torch.equal(qtool.shard_bags(ours)({"item": request})["item"], found["item"])


@pytest.mark.parametrize("method", METHODS)
def test_a_bare_weights_file_from_the_command_line(method, command, tmp_path):
    torch.manual_seed(0)
    tables = {"bags.items.weight": torch.randn(300, 33), "users": torch.randn(100, 8).bfloat16()}
    dense = {"top.weight": torch.randn(4, 8), "top.bias": torch.randn(4), "step": torch.tensor(7)}
    save_file(tables | dense, tmp_path / "weights.safetensors")
    job = ["weights.safetensors", "--method", method, "--json"]
    planned, made = command("plan", *job), command("quantize", *job)
    assert made.code == 0
    assert planned.json["output_bytes"] == (tmp_path / "out/model.safetensors").stat().st_size
    errors = {entry["name"]: entry["weight_error"] for entry in made.json["tensors"] if entry["quantized"]}
    assert set(errors) == set(tables)
    loaded = qtool.load(tmp_path / "out")
    items = loaded["bags"]["items"](torch.arange(300)[:, None])
    error = (items - tables["bags.items.weight"]).norm() / tables["bags.items.weight"].norm()
    assert errors["bags.items.weight"] == pytest.approx(error.item(), rel=1e-3)
    assert all(torch.equal(loaded.state_dict()[name], tensor) for name, tensor in dense.items())
    assert command("verify", "out").code == 0
    save_file({name: -tensor for name, tensor in tables.items()}, tmp_path / "other.safetensors")
    assert command("verify", "out", "--against", "other.safetensors").code == 1
    assert "no model to run" in command("quantize", "weights.safetensors", "-o", "new").err
