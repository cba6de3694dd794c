import os
import subprocess
import sys
from pathlib import Path

import pytest
import recommender
import torch
from safetensors.torch import save_file

import qtool

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharding")
    save_file(recommender.float_model()["bags"].state_dict(), folder / "tables.safetensors")
    qtool.quantize(folder / "tables.safetensors", "embedding-int8", folder / "tables", device="cpu")
    return folder


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.slow), 2, pytest.param(3, marks=pytest.mark.slow)])
def test_real_processes_give_the_unsharded_bits(ranks, root):
    work = root / f"world{ranks}"
    work.mkdir()
    commands = ([sys.executable, recommender.__file__, str(rank), str(ranks), work] for rank in range(ranks))
    processes = [subprocess.Popen(command, env=os.environ | LOOPBACK) for command in commands]
    try:
        assert [process.wait(timeout=180) for process in processes] == [0] * ranks
    finally:
        for process in processes:
            process.kill()

    bags, (_, requests) = (
        qtool.quantize_module(recommender.float_model()["bags"], "embedding-int8"),
        recommender.batch(),
    )
    expected = recommender.outputs(bags, requests)
    assert all(torch.equal(expected[name][0], bags[name](*request)) for name, request in requests.items())
    loads = []
    for rank in range(ranks):
        result = torch.load(work / f"rank{rank}")
        for way in ("folder", "module"):
            torch.testing.assert_close(result[way], expected, atol=0, rtol=0)
        assert result["read"] == {name for name, owner in result["placement"].items() if owner == rank}
        loads.append(sum(rows * columns for rows, columns in map(recommender.TABLES.get, result["read"])))
        assert "Index 870 is out of range" in result["out of range"]
        assert ("Rank 0" if rank else "Index -1") in result["one rank wrong"]
        assert ranks == 1 or "same input" in result["unequal"]
        assert ranks == 1 or "has been destroyed" in result["no group"]
    assert max(loads) < 1.2 * sum(loads) / ranks


def test_the_whole_model_in_int8_stays_close_with_int8_pooled_output():
    model, (dense, requests) = recommender.float_model(), recommender.batch()
    packed = qtool.quantize_module(model, "int8", skip="bags")
    pooled = qtool.shard_bags(qtool.quantize_module(model["bags"], "embedding-int8"), output="int8")(requests)
    assert {name: q.codes.shape for name, q in pooled.items()} == {
        n: (256, s[1]) for n, s in recommender.TABLES.items()
    }
    expected = recommender.predict(model, dense, [model["bags"][name](*request) for name, request in requests.items()])
    found = recommender.predict(packed, dense, [q.dequantize() for q in pooled.values()])
    assert found.shape == (256, 21)
    assert (found - expected).norm() < 0.02 * expected.norm()


@pytest.mark.slow
def test_the_shipped_example_runs_under_torchrun(root):
    example = Path(__file__).parents[2] / "examples/shard_bags.py"
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        *rendezvous,
        "--nproc-per-node=2",
        example,
        root / "tables",
    ]
    output = subprocess.check_output(command, env=os.environ | LOOPBACK, text=True, timeout=180)
    assert "rank 0 holds" in output and "rank 1 holds" in output
    assert "plain0: [2, 128]" in output


def test_bad_input_is_named(root):
    with pytest.raises(qtool.InputError, match="Not quantized bags: plain0"):
        qtool.shard_bags(recommender.float_model()["bags"])
    with pytest.raises(qtool.InputError, match="Did you mean 'plain4'"):
        qtool.shard_bags(root / "tables")({"plain44": recommender.batch()[1]["plain4"]})
