"""Each kind of real model passes at 8 bits and fails at 2. Run as `tests/run tests/slow/real_models.py`.

It downloads about 1 GB of models, and needs espeak-ng on the PATH for speech.
"""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from matplotlib.cbook import get_sample_data
from sklearn.datasets import load_sample_images

import qtool
from qtool.inputs.builtin import builtin_text


def speech(folder):
    if not shutil.which("espeak-ng"):
        pytest.skip("espeak-ng is not on the PATH")
    sentences = re.findall(r"(?<=\. )[A-Z][a-z ,]{70,130}\.", builtin_text("evaluation"))[:4]
    for index, sentence in enumerate(sentences):
        subprocess.run(["espeak-ng", "-v", "en-us", "-s", "140", "-w", folder / f"{index}.wav", sentence], check=True)
    return folder


def images(folder):
    for file in (*load_sample_images().filenames, get_sample_data("grace_hopper.jpg", asfileobj=False)):
        shutil.copy(file, folder / Path(file).name)
    return folder


@pytest.mark.parametrize(
    ("model", "make_inputs"),
    [
        ("openai/whisper-tiny", speech),
        ("HuggingFaceTB/SmolVLM-256M-Instruct", images),
        ("sentence-transformers/all-MiniLM-L6-v2", lambda folder: None),
    ],
    ids=["speech", "images", "sentences"],
)
def test_eight_bits_pass_and_two_fail(model, make_inputs, tmp_path, monkeypatch):
    monkeypatch.setattr("qtool.evaluation.replies.REPLY_TOKENS", 64)
    (tmp_path / "inputs").mkdir()
    (tmp_path / "int2.yaml").write_text("scheme: {type: int2}")
    data = make_inputs(tmp_path / "inputs")
    fine = qtool.quantize(model, "int8", tmp_path / "fine", eval=data)
    coarse = qtool.quantize(model, recipe=tmp_path / "int2.yaml", output=tmp_path / "coarse", eval=data)
    for report in (fine, coarse):
        print(report.evaluation.model_dump(exclude={"layers", "blocks", "kl_histogram", "passages"}))
    assert (fine.ok, fine.evaluation.grade in ("lossless", "close")) == (True, True)
    assert (coarse.ok, coarse.evaluation.grade) == (False, "broken")
