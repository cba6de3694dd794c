import random

import pytest
import torch

from qtool.model.streaming.spilled import SpilledStore

CPU = torch.device("cpu")
VIEWS = [
    lambda x: x,
    lambda x: x.transpose(0, 2),
    lambda x: x[1:],
    lambda x: x[:, ::2],
    lambda x: x[:1].expand(3, -1, -1),
    lambda x: x[:0],
    lambda x: x[1, 1, 1],
]
DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64]


@pytest.mark.parametrize("seed", range(5))
def test_it_gives_back_what_a_dict_would(seed, tmp_path):
    draw, store, expected, earlier_reads = random.Random(seed), SpilledStore(tmp_path / "file"), {}, []
    torch.manual_seed(seed)
    for step in range(200):
        key = f"key-{draw.randrange(6)}"
        if key in expected and draw.random() < 0.4:
            earlier_reads.append((store.get(key, CPU)["rows"][0], expected.pop(key)[0]))
            store.drop(key)
        else:
            tensor = draw.choice(VIEWS)(torch.randint(5, (3, 4, draw.choice([2, 5]))).to(draw.choice(DTYPES)))
            store.put(key, {"rows": (tensor, None, step)})
            expected[key] = (tensor.clone(), None, step)
        assert sorted(store.keys) == sorted(expected)
        for name, (tensor, *others) in expected.items():
            found, *found_others = store.get(name, CPU)["rows"]
            assert (found.dtype, found.stride(), found_others) == (tensor.dtype, tensor.stride(), others)
            assert torch.equal(found, tensor)
    assert all(torch.equal(*pair) for pair in earlier_reads)  # though their space has been written over


def test_the_file_does_not_grow_with_the_blocks(tmp_path):
    stream, scratch = SpilledStore(tmp_path / "stream"), SpilledStore(tmp_path / "scratch")
    stream.put("after-0", torch.zeros(100))
    for block in range(50):
        stream.put(f"after-{block + 1}", torch.zeros(100))
        stream.drop(f"after-{block}")
        scratch.put("routed", torch.zeros(100 - block))
        scratch.drop("routed")

    assert [(tmp_path / name).stat().st_size for name in ("stream", "scratch")] == [800, 400]
    stream.clear()
    assert (tmp_path / "stream").stat().st_size == 0


def test_a_file_cut_short_is_an_error(tmp_path):
    store = SpilledStore(tmp_path / "file")
    store.put("key", torch.ones(4))
    (tmp_path / "file").write_bytes(b"abc")

    with pytest.raises(OSError, match="was truncated"):
        store.get("key", CPU)
