import json
import random
import shutil
import struct

import pytest
from folders import edit_json, failures, reseal
from small_models import QUICK

import qtool


@pytest.fixture(scope="module")
def sharded(source_of, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded") / "out"
    qtool.quantize(source_of(), "int4", folder, shard_size="150KB", **QUICK)
    assert qtool.verify(folder, quick=True).ok
    return folder


def flip(folder, draw):
    content = bytearray((path := draw.choice(sorted(folder.iterdir()))).read_bytes())
    content[draw.randrange(len(content))] ^= 1 << draw.randrange(8)
    path.write_bytes(content)


def cut(folder, draw):
    content = (path := draw.choice(sorted(folder.iterdir()))).read_bytes()
    path.write_bytes(content[: draw.randrange(len(content))])


def lose(folder, draw):
    draw.choice(sorted(folder.glob("*.safetensors"))).unlink()


def add(folder, draw):
    name = draw.choice(["model.safetensors", "model-00009-of-00009.safetensors", "pytorch_model.bin"])
    shutil.copy(draw.choice(sorted(folder.glob("*.safetensors"))), folder / name)


def edit(folder, draw):
    def change(holder):
        key = draw.choice(sorted(holder))
        if isinstance(holder[key], dict) and holder[key]:
            return change(holder[key])
        holder[key] = draw.choice([v for v in (0, -1, 3, 10**9, "other", None, [], {}) if v != holder[key]])

    edit_json(folder / "config.json", lambda config: change(draw.choice([config, config["quantization_config"]])))


@pytest.mark.parametrize("corrupt", [flip, cut, lose, add, edit])
@pytest.mark.mostly_slow
def test_forty_corruptions_of_each_kind_are_all_caught(corrupt, sharded, tmp_path):
    for seed in range(40):
        folder = shutil.copytree(sharded, tmp_path / str(seed))
        corrupt(folder, random.Random(seed))
        assert not qtool.verify(folder, quick=True).ok, seed


def lie_about_a_size(folder):
    content = (path := sorted(folder.glob("*.safetensors"))[0]).read_bytes()
    (length,) = struct.unpack("<Q", content[:8])
    header = json.loads(content[8 : 8 + length])
    header[max(header)]["shape"] = [2**40]
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + content[8 + length :])


def point_outside(folder):
    shard = sorted(folder.glob("*.safetensors"))[0]
    index = folder / "model.safetensors.index.json"
    index.write_text(index.read_text().replace(shard.name, f"../{shard.name}"))
    shard.rename(folder.parent / shard.name)


def claim(**claims):
    return lambda folder: edit_json(folder / "qtool-report.json", lambda report: report.update(claims))


@pytest.mark.parametrize(
    ("lie", "detail"),
    [
        (lie_about_a_size, "damaged or cut short"),
        (point_outside, "not in the folder"),
        (claim(output_bytes=1), "size of the weights"),
        (claim(format="awq"), "the layout"),
        (claim(run=None), "whether a run made it"),
        (claim(schema=2), "Upgrade qtool"),
    ],
)
def test_a_folder_that_lies_is_refused_though_its_checksums_fit(lie, detail, sharded, tmp_path):
    lie(folder := shutil.copytree(sharded, tmp_path / "out"))
    reseal(folder)
    assert detail in "".join(failures(qtool.verify(folder, quick=True)).values())


def test_a_flattered_report_is_caught(result):
    edit_json(result / "qtool-report.json", lambda report: report["evaluation"].update(kl=0.0))
    assert "qtool-report.json has changed" in failures(qtool.verify(result, quick=True))["checksums"]
