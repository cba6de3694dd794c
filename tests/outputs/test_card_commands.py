"""What a card says to run, run in llama.cpp and Ollama."""

import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import time

import gguf
import numpy as np
import pytest
import torch
import transformers
from folders import edit_json, failures
from laptop_models import FAMILIES, family_model
from llama_cpp import decoded_logits, distance, last_logits, needs_llama_cpp, run
from small_models import save, small_adapter
from templates import needs_the_converter
from vision_models import save_with_its_processor, wrapped

import qtool

QUICKLY = {"samples": 4, "seq_len": 32, "no_eval": True}


@needs_llama_cpp
@pytest.mark.parametrize("flags", [{"fit": "8GB"}, {"context": 1024, "gguf_type": "Q8_0"}], ids=["fit", "long"])
def test_with_longrope_the_card_s_context_gives_the_logits_that_were_graded(flags, tmp_path):
    rotary = FAMILIES["phi3_long"][1]["rope_parameters"] | {"long_factor": [9.0] * 12}
    lengths = {"original_max_position_embeddings": 256, "max_position_embeddings": 1024}
    source = save(family_model("phi3_long", rope_parameters=rotary, **lengths), tmp_path / "source")
    report = qtool.quantize(source, "int4", tmp_path / "out", format="gguf", **QUICKLY, **flags)
    context = int(re.search(r" -c (\d+)", report.running_command)[1])
    assert context == report.fit.context == flags.get("context", 256)
    found = decoded_logits(tmp_path / "out/model.gguf", tmp_path, context=context)
    assert distance(found, qtool.load(tmp_path / "out")) < 0.004
    assert failures(qtool.verify(tmp_path / "out", quick=True)) == {}


@needs_llama_cpp
@needs_the_converter
def test_the_default_result_takes_a_lora_of_the_float_model_and_awq_s_card_warns(tmp_path):
    source = save(family_model("llama3"), tmp_path / "source")
    merged = small_adapter(source, tmp_path / "lora", target_modules="all-linear").merge_and_unload()
    converter = f"{os.environ['LLAMA_CPP_SOURCE']}/convert_lora_to_gguf.py"
    run(sys.executable, converter, tmp_path / "lora", "--base", source, "--outfile", tmp_path / "lora.gguf")
    qtool.quantize(source, output=tmp_path / "default", gguf_type="Q8_0", **QUICKLY)
    qtool.quantize(source, "awq", tmp_path / "awq", gguf_type="Q8_0", **QUICKLY)
    default, awq = (
        distance(
            last_logits(tmp_path / name / "model.gguf", tmp_path, flags=["--lora", tmp_path / "lora.gguf"]), merged
        )
        for name in ("default", "awq")
    )
    assert default < 0.05 < awq
    assert "will not fit" in (tmp_path / "awq/README.md").read_text()
    assert "will not fit" not in (tmp_path / "default/README.md").read_text()


@pytest.fixture
def ollama(tmp_path):
    """Runs a shell line against an Ollama server of its own, on loopback."""
    if not shutil.which("ollama"):
        pytest.skip("Ollama is not on the PATH")
    with socket.create_server(("127.0.0.1", 0)) as free:
        host = f"127.0.0.1:{free.getsockname()[1]}"
    environment = os.environ | {"OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1", "HOME": str(tmp_path)}
    quietly = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}

    def shell(line, folder=tmp_path):
        return subprocess.run(line, shell=True, cwd=folder, env=environment, capture_output=True, text=True)

    with subprocess.Popen(["ollama", "serve"], env=environment, **quietly) as server:
        try:
            assert any(shell("ollama list").returncode == 0 or time.sleep(0.2) for _ in range(100))
            yield shell
        finally:
            server.terminate()


def test_ollama_gets_the_context_the_sampling_defaults_and_the_tower(ollama, tmp_path):
    source = save_with_its_processor(wrapped("gemma3"), tmp_path / "source")
    edit_json(source / "generation_config.json", lambda it: it.update(do_sample=True, temperature=0.25, top_k=7))
    qtool.quantize(source, "int4", tmp_path / "out", gguf_type="Q8_0,Q4_0", context="8k", no_eval=True)
    (line,) = (each for each in (tmp_path / "out/README.md").read_text().splitlines() if each.startswith("ollama"))
    assert "0.30" in line
    assert ollama(line.partition("&&")[0], tmp_path / "out").returncode == 0
    shown = ollama(f"ollama show --modelfile {shlex.split(line)[2]}").stdout
    parameters = dict(re.findall(r"^PARAMETER (\w+) (\S+)", shown, re.MULTILINE))
    assert parameters == {"num_ctx": "8192", "temperature": "0.25", "top_k": "7"}
    assert len(re.findall(r"^FROM ", shown, re.MULTILINE)) == 2


def test_ollama_s_modelfile_names_every_split(source, tmp_path):
    report = qtool.quantize(source, output=tmp_path / "out", gguf_type="F16", shard_size="300kB", no_eval=True)
    named = re.findall(r"^FROM \./(.*)", (tmp_path / "out/Modelfile").read_text(), re.MULTILINE)
    assert len(named) > 1 and named == sorted(file for file in report.files if file.endswith(".gguf"))


def test_every_model_of_a_set_counts_the_tower_in_its_memory(tmp_path):
    source = save_with_its_processor(wrapped("gemma3"), tmp_path / "source")
    report = qtool.quantize(source, "int4", tmp_path / "out", gguf_type="Q8_0,Q4_0", no_eval=True)
    for variant in report.variants:
        files = (variant.files[0], "mmproj-model-F16.gguf")
        assert variant.fit.weights_bytes == sum((tmp_path / "out" / file).stat().st_size for file in files)


@pytest.mark.parametrize("stated", [{}, {"image_mean": None, "image_std": None}], ids=["missing", "null"])
@pytest.mark.parametrize("wrapper", ["qwen3_vl", "gemma3"])
def test_the_tower_normalises_images_as_the_processor_does(wrapper, stated, tmp_path):
    source = save_with_its_processor(wrapped(wrapper), tmp_path / "source")
    (source / "preprocessor_config.json").write_text("{}")
    processor = transformers.AutoImageProcessor.from_pretrained(source)
    edit_json(source / "preprocessor_config.json", lambda settings: settings.update(stated))
    qtool.quantize(source, "int4", tmp_path / "out", format="gguf", no_eval=True)
    fields = gguf.GGUFReader(tmp_path / "out/mmproj-model-F16.gguf").fields
    for key in ("image_mean", "image_std"):
        assert np.allclose(fields[f"clip.vision.{key}"].contents(), getattr(processor, key))


def test_a_renamed_tower_still_verifies_and_a_missing_one_is_named(tmp_path):
    source = save_with_its_processor(wrapped("gemma3"), tmp_path / "source")
    qtool.quantize(source, "int4", out := tmp_path / "out", format="gguf", no_eval=True)
    (out / "mmproj-model-F16.gguf").rename(out / "eyes.gguf")
    assert failures(qtool.verify(out, quick=True)) == {}
    (out / "eyes.gguf").unlink()
    assert "mmproj-model-F16.gguf is missing" in failures(qtool.verify(out, quick=True))["structure"]


def test_vllm_is_named_only_for_a_class_that_it_has(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    t5 = transformers.T5Config(vocab_size=512, d_model=64, d_ff=64, d_kv=32, num_layers=1, num_heads=2)
    models = {
        "vit": transformers.ViTForImageClassification(transformers.ViTConfig(image_size=32, **sizes)),
        "t5": transformers.T5ForConditionalGeneration(t5),
        "untied gemma": family_model("gemma2", tie_word_embeddings=False),
        "gemma": family_model("gemma2"),
    }
    for name, model in models.items():
        source = save(model, tmp_path / name, torch.bfloat16)
        for layout in ("compressed-tensors", "awq") if "gemma" in name else ("auto",):
            report = qtool.quantize(source, "int4", format=layout, device="meta", no_eval=True)
            assert ("vllm" in report.runs_on) == (name == "gemma"), name
