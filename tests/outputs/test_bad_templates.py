"""A template that is not the source's is refused, or else the file is still the source in llama.cpp."""

import json
import os
import random
import shutil
import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch
import transformers
from folders import edit_config, edit_json, failures, reseal
from laptop_models import THETA, YARN, family_model
from llama_cpp import PROMPT, decoded_logits, distance, last_logits, needs_llama_cpp, run
from safetensors.torch import load_file, save_file
from small_models import QUICK, save, tokenizer
from template_models import template_model
from templates import convert, needs_the_converter, rewritten, with_own_template

import qtool

pytestmark = needs_llama_cpp
MODELS = {
    "llama3": lambda: family_model("llama3"),
    "gemma3": lambda: family_model("gemma3"),
    "qwen3_moe": lambda: family_model("qwen3_moe"),
    "olmo2": lambda: template_model("olmo2"),
    "gpt_neox": lambda: template_model("gpt_neox"),
    "jamba": lambda: template_model("jamba"),
}
DRAWS = 300 if os.environ.get("QTOOL_ALL_FAULTS") else 40


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    root = tmp_path_factory.mktemp("converted")
    convert(*(save(make(), root / name) for name, make in MODELS.items()))
    return root


def through(template, source, tmp_path, **flags):
    flags = {"gguf_type": "F16", "no_eval": True, "overwrite": True} | flags
    qtool.quantize(source, "int4", tmp_path / "out", template=template, **flags)
    return tmp_path / "out/model.gguf"


def refusal(template, source, tmp_path):
    with pytest.raises(qtool.InputError) as refused:
        through(template, source, tmp_path)
    assert not (tmp_path / "out").exists()
    return str(refused.value)


def edited_value(value, draw):
    if isinstance(value, list):
        changed = list(value)
        one, other = draw.sample(range(len(value)), 2)
        changed[one], changed[other] = value[other], value[one]
        return changed if changed != value else [edited_value(value[0], draw), *value[1:]]
    if isinstance(value, bool):
        return not value
    if isinstance(value, str):
        return draw.choice(["qwen2", "llama", "default", "yarn"])
    return draw.choice([2 * value + (value == 0), value + 1, type(value)(value / 2)])


def change_one_thing(tensors, entries, draw):
    """Makes one random change, and returns it in words."""
    name = draw.choice(list(tensors))
    key = draw.choice([key for key in entries if key != "general.quantization_version"])
    twins = [other for other in tensors if other != name and tensors[other].shape == tensors[name].shape]
    kind = draw.choice(["scale", "shift", "zero", "zero the end", "drop", "add", "swap", "reverse", *["edit"] * 6])
    if kind == "edit":
        entries[key] = edited_value(entries[key], draw)
        return f"{key} = {str(entries[key])[:40]}"
    if kind == "scale":
        tensors[name] *= draw.choice([-1, 0.5, 1.1, 2])
    elif kind == "shift":
        tensors[name] += draw.choice([-1, 1])
    elif kind == "drop":
        del tensors[name]
    elif kind == "add":
        added = draw.choice([name.replace(".weight", ".bias"), name.replace("blk.1", "blk.2"), "rope_freqs.weight"])
        tensors[added if added not in tensors else "extra.weight"] = tensors[name].reshape(-1)[:16].astype(np.float32)
    elif kind == "swap" and twins:
        twin = draw.choice(twins)
        tensors[name], tensors[twin] = tensors[twin], tensors[name]
    elif kind == "reverse":
        tensors[name] = tensors[name][::-1]
    else:
        tensors[name][-1 - len(tensors[name]) // 20 if kind == "zero the end" else 0 :] = 0
    return f"{kind} {name}"


@needs_the_converter
@pytest.mark.parametrize("family", MODELS)
@pytest.mark.mostly_slow
def test_after_one_change_a_template_is_refused_or_gives_the_source(family, converted, tmp_path):
    model, source, sound = MODELS[family](), converted / family, converted / f"{family}.gguf"
    assert distance(last_logits(through(sound, source, tmp_path), tmp_path, context=256), model) < 0.01
    text, draw, changes, refused = f"<s>{PROMPT} 12345 it's\n\n  end", random.Random(family), [], 0
    for count in range(DRAWS):
        template = rewritten(
            sound, tmp_path / f"{count}.gguf", lambda *parts: changes.append(change_one_thing(*parts, draw))
        )
        try:
            file = through(template, source, tmp_path)
        except qtool.InputError:
            refused += 1
            continue
        assert distance(last_logits(file, tmp_path, context=256), model) < 0.01, changes[-1]
        ids = json.loads(run("llama-tokenize", "-m", file, "-p", text, "--ids", "--no-escape"))
        assert ids == tokenizer()(text).input_ids, changes[-1]
    assert DRAWS / 2 < refused < DRAWS


def test_an_unfinished_download_is_refused(tmp_path):
    _, source, template = with_own_template("llama", tmp_path)
    content = template.read_bytes()
    kept = len(content) * 3 // 4
    (tmp_path / "t.gguf").write_bytes(content[:kept] + bytes(len(content) - kept))
    assert "unfinished download" in refusal(tmp_path / "t.gguf", source, tmp_path)


@pytest.mark.parametrize(("in_the_source", "in_the_template"), [(3, 4), (4, 3)])
def test_a_template_with_another_number_of_layers_is_refused(in_the_source, in_the_template, tmp_path):
    model = family_model("llama", num_hidden_layers=4)
    for depth in (4, 3):
        del model.model.layers[depth:]
        model.config.num_hidden_layers = depth
        save(model, tmp_path / str(depth))
    qtool.quantize(tmp_path / str(in_the_template), output=tmp_path / "floats", gguf_type="F16", no_eval=True)
    said = refusal(tmp_path / "floats/model.gguf", tmp_path / str(in_the_source), tmp_path)
    assert f"it has {in_the_template} layers, and the float model has {in_the_source}" in said


def nudged(name):
    def edit(tensors, entries):
        tensors[name] *= 1 + 0.01 * np.random.default_rng(0).standard_normal(tensors[name].shape).astype(np.float32)

    return edit


def rescaled(tensors, entries):
    """Twice the norm and half the matrices that read it are the same model, but no converter writes that."""
    for role, factor in {"ffn_norm": 2, "ffn_gate": 0.5, "ffn_up": 0.5}.items():
        tensors[f"blk.0.{role}.weight"] *= factor


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda tensors, _: tensors.pop("blk.1.ffn_down.weight"), "lacks the source's model.layers.1.mlp.down_proj"),
        (nudged("blk.1.attn_v.weight"), "other weights than the source in model.layers.1.self_attn.v_proj"),
        (nudged("blk.0.ffn_norm.weight"), "other weights than the source"),
        (nudged("token_embd.weight"), "other weights than the source"),
        (rescaled, "other weights than the source"),
        (lambda _, entries: entries.update({"llama.rope.freq_base": 1e4}), "rope.freq_base is 10000, and the float"),
    ],
)
def test_a_refusal_names_what_differs(edit, cause, tmp_path):
    _, source, template = with_own_template("llama", tmp_path, mlp_bias=False, attention_bias=False)
    assert cause in refusal(rewritten(template, tmp_path / "t.gguf", edit), source, tmp_path)


def test_a_template_that_lacks_the_source_s_added_tokens_or_ids_is_refused(tmp_path):
    model, source, template = with_own_template("llama", tmp_path)
    vocabulary = json.loads((source / "tokenizer.json").read_text())["model"]["vocab"]
    swapped = {"a": vocabulary["b"], "b": vocabulary["a"]}
    edit_json(source / "tokenizer.json", lambda stored: stored["model"]["vocab"].update(swapped))
    assert "another vocabulary than the source: it lacks 'b', 'a'" in refusal(template, source, tmp_path)
    model.resize_token_embeddings(520)
    own = transformers.AutoTokenizer.from_pretrained(grown := save(model, tmp_path / "grown"))
    own.add_tokens([f"<new{number}>" for number in range(8)])
    own.save_pretrained(grown)
    assert "it lacks '<new0>'" in refusal(template, grown, tmp_path)


def test_yarn_that_was_added_later_is_written_or_refused(tmp_path):
    _, source, template = with_own_template("llama", tmp_path)
    edit_config(source, rope_parameters=YARN)
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    assert distance(last_logits(through(template, source, tmp_path), tmp_path), model) < 0.004


@needs_the_converter
def test_a_family_without_a_description_is_checked_alike_as_a_folder_and_as_a_file(converted, tmp_path):
    source = shutil.copytree(converted / "olmo2", tmp_path / "source")
    file = through(converted / "olmo2.gguf", source, tmp_path, gguf_type="Q8_0")
    assert all(qtool.verify(each, **QUICK).ok for each in (file, file.parent))
    edit_config(source, rope_parameters=YARN)
    shutil.rmtree(file.parent)
    assert "olmo2.rope.scaling.type is missing, and the float model has yarn" in refusal(
        converted / "olmo2.gguf", source, tmp_path
    )


@pytest.mark.parametrize(
    ("old", "new", "check"),
    [
        (np.float32(THETA["rope_theta"]).tobytes(), np.float32(1e4).tobytes(), "settings"),
        (b"m.role", b"m.name", "tokenizer"),
    ],
    ids=["rotary base", "chat template"],
)
def test_both_forms_of_verify_find_wrong_metadata(old, new, check, tmp_path):
    _, source, template = with_own_template("llama", tmp_path)
    file = through(template, source, tmp_path, gguf_type="Q8_0")
    file.write_bytes(file.read_bytes().replace(old, new, 1))
    reseal(file.parent)
    as_a_folder, as_a_file = (failures(qtool.verify(each, against=source, **QUICK)) for each in (file.parent, file))
    assert list(as_a_folder) == [check] and as_a_folder == as_a_file
    assert list(failures(qtool.verify(file.parent, quick=True))) == [check]


def test_verify_fails_a_folder_whose_grade_used_a_tensor_beside_the_file(tmp_path):
    """0.4.0 wrote this from a template with a zeroed tensor."""
    _, source, template = with_own_template("llama", tmp_path)
    out, key = through(template, source, tmp_path).parent, "model.norm.weight"
    stored = next(t for t in gguf.GGUFReader(out / "model.gguf", "r+").tensors if t.name == "output_norm.weight")
    stored.data[:] = 0
    stored.data.flush()
    save_file({key: load_file(source / "model.safetensors")[key]}, out / "model-for-qtool.safetensors")

    def as_unmapped(config):
        own = config["quantization_config"]
        own.update(other_tensors=["output_norm.weight"], other_files=["model-for-qtool.safetensors"])
        del own["template"]["places"][key]

    edit_json(out / "config.json", as_unmapped)
    (out / "qtool-report.json").unlink()
    assert "only zeros in output_norm.weight" in failures(qtool.verify(out, against=source, **QUICK))["structure"]


def test_the_source_s_chat_template_and_stop_tokens_replace_the_template_s(tmp_path):
    _, source, template = with_own_template("llama", tmp_path)
    (source / "chat_template.jinja").write_text(newer := "{% for m in messages %}<{{ m.content }}>{% endfor %}")
    edit_json(source / "generation_config.json", lambda settings: settings.update(eos_token_id=[0, 77]))
    fields = gguf.GGUFReader(through(template, source, tmp_path)).fields
    assert fields["tokenizer.chat_template"].contents() == newer
    assert {fields[f"tokenizer.ggml.{kind}_token_id"].contents() for kind in ("eos", "eot")} == {0, 77}


@needs_the_converter
@pytest.mark.parametrize("name", [None, "Public"])
def test_the_name_of_the_converted_folder_reaches_no_file(name, tmp_path):
    convert(source := save(family_model("llama"), tmp_path / "acme-merger-7B-clientX"))
    template = tmp_path / f"{source.name}.gguf"
    assert b"clientX" in template.read_bytes()
    private = {"general.description": "Made in /home/someone/acme", "quantize.imatrix.file": "/home/someone/acme.dat"}
    template = rewritten(template, tmp_path / "t.gguf", lambda _, entries: entries.update(private))
    out = through(template, source, tmp_path, name=name).parent
    assert not [file for file in out.iterdir() for word in (b"acme", b"clientx") if word in file.read_bytes().lower()]


REFUSING = """
import resource, sys, qtool, qtool.jobs.quantize.run, qtool.outputs.gguf.layout
qtool.quantize(sys.argv[1], "int4", device="meta", gguf_type="Q8_0", no_eval=True)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
try:
    qtool.quantize(sys.argv[1], "int4", device="meta", template=sys.argv[2], no_eval=True)
except qtool.InputError:
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss is in kilobytes on Linux")
def test_refusing_a_large_embedding_takes_a_small_multiple_of_it(tmp_path):
    _, source, template = with_own_template("llama", tmp_path, vocab_size=128_000)
    template = rewritten(template, tmp_path / "t.gguf", lambda tensors, _: tensors["token_embd.weight"][9].fill(1))
    # Through a shell, since a child's peak starts at its parent's.
    command = ["sh", "-c", '"$@"; :', "sh", sys.executable, "-c", REFUSING, source, template]
    kilobytes = int(subprocess.run(command, capture_output=True, check=True, cwd=tmp_path).stdout)
    assert kilobytes * 1024 < 6 * 128_000 * 128 * 4


def test_a_big_endian_template_is_named_so(tmp_path):
    _, source, template = with_own_template("llama", tmp_path)
    swapped = rewritten(template, tmp_path / "t.gguf", endianess=gguf.GGUFEndian.BIG)
    assert "is big-endian" in refusal(swapped, source, tmp_path)


@torch.no_grad()
def test_an_untied_head_that_equals_the_embedding_gets_its_own_tensor(tmp_path):
    model = family_model("llama3")
    model.lm_head.weight.copy_(model.model.embed_tokens.weight)
    source = save(model, tmp_path / "source")
    qtool.quantize(source, output=tmp_path / "floats", gguf_type="F16", no_eval=True)
    file = through(tmp_path / "floats/model.gguf", source, tmp_path, gguf_type="Q4_0")
    assert distance(decoded_logits(file, tmp_path), qtool.load(file.parent)) < 0.004
