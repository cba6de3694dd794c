import re
from pathlib import Path

import pytest
import transformers
from folders import edit_config, edit_json

import qtool
from qtool.storage.side_files import is_tokenizer_file

PRIVATE = [".env.local", "prod.env", "id_rsa", "token", "train.jsonl", "train.py", "license_keys.json"]
PRIVATE += ["search_terms.txt", "drivers_license.pdf", "license_key.txt", "vocab_private.txt", "notice_to_staff.md"]
PRIVATE += ["licenses/drivers_license.pdf", "churn.model", "my_prompt.jinja", "old_processor_config.json"]
PUBLIC = ["LICENSE", "NOTICE.txt", "USE_POLICY.md", "MODEL_LICENSE", "LICENSE-APACHE.md", "licenses/mit.txt"]


@pytest.fixture
def training_folder(source):
    for name in (*PRIVATE, *PUBLIC, "wandb/run-1/config.yaml", "checkpoint-5/tokenizer.json", "old.safetensors"):
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_text("x")
    (source / "wandb/debug.log").symlink_to("gone")
    return source


def test_private_files_stay_behind_and_are_listed(training_folder, command, tmp_path):
    planned = command("plan", training_folder, "--method", "int4")
    assert [name for name in (*PRIVATE, "wandb/", "--include") if name not in planned.out] == []
    report = qtool.quantize(training_folder, "int4", no_eval=True)
    assert set(report.left_out) == {*PRIVATE, "wandb/", "checkpoint-5/", "old.safetensors"}
    assert set(PUBLIC) <= set(report.files)
    assert not any((tmp_path / "out" / name).exists() for name in report.left_out)


def test_include_adds_files_to_a_finished_folder(training_folder, command):
    job = ["quantize", training_folder, "--method", "int4", "--no-eval", "--json"]
    before = command(*job).json["files"]
    after = command(*job, "--include", "*.jsonl", "--include", "wandb/").json["files"]
    assert after.keys() - before.keys() == {"train.jsonl", "wandb/run-1/config.yaml"}
    assert "Did you mean 'train.jsonl'" in command(*job, "--include", "trian.jsonl").err
    assert "other weights" in command(*job, "--include", "old*").err


def test_a_model_s_own_code_travels_with_what_it_imports(training_folder, tmp_path):
    (training_folder / "own.py").write_text("from .helpers import thing\n")
    (training_folder / "helpers.py").write_text("thing = 1\n")
    edit_config(training_folder, auto_map={"AutoModel": "own.Own"})
    report = qtool.quantize(training_folder, "int4", tmp_path / "out", no_eval=True)
    assert {name for name in report.files if name.endswith(".py")} == {"own.py", "helpers.py"}


def test_every_vocabulary_file_that_transformers_reads_is_copied():
    listed = r"(?i)vocab_files_names\s*=\s*\{(.*?)\}"
    code = (file.read_text() for file in Path(transformers.__file__).parent.rglob("tokenization_*.py"))
    entries = " ".join(found for text in code for found in re.findall(listed, text, re.DOTALL))
    names = set(re.findall(r':\s*"([^"]+)"', entries))
    assert len(names) > 20 and [name for name in names if not is_tokenizer_file(name)] == []


def test_a_tokenizer_s_own_code_brings_the_vocabulary_that_it_names(training_folder, tmp_path):
    (training_folder / "own.py").write_text('VOCAB_FILES_NAMES = {"vocab_file": "own.tiktoken"}\n')
    for name in ("own.tiktoken", "other.tiktoken"):
        (training_folder / name).write_text("x")
    edit_json(training_folder / "tokenizer_config.json", lambda it: it.update(auto_map={"AutoTokenizer": ["own.Own"]}))
    report = qtool.quantize(training_folder, "int4", tmp_path / "out", no_eval=True)
    assert "own.tiktoken" in report.files and "other.tiktoken" in report.left_out
