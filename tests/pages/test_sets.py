"""The card and the page of a set of GGUF files. A Markdown parser reads the card, and llama.cpp runs its lines."""

import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import time
from contextlib import contextmanager, suppress
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from xml.etree import ElementTree

import pytest
from huggingface_hub import ModelCard
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]
from laptop_models import family_model
from llama_cpp import free_port, needs_llama_cpp
from markdown_it import MarkdownIt
from small_models import QUICK, save

import qtool
from qtool.pages.file_table import model_files
from qtool.pages.recommendations import recommendations
from qtool.pages.server_commands import server_commands
from qtool.schema.report import read_report

FLAGS = {"gguf_type": "Q8_0,Q4_0,BF16,F16", "name": "Tiny", **QUICK}
GB = 10**9


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root = tmp_path_factory.mktemp("set")
    qtool.quantize(save(family_model("llama3"), root / "source"), "int4", root / "out", **FLAGS)
    return root / "out"


def card_of(folder):
    rendered = MarkdownIt("commonmark").enable("table").render(ModelCard.load(folder / "README.md").text)
    return ElementTree.fromstring(f"<card>{rendered}</card>")


def test_the_card_has_one_table_with_every_file_from_the_smallest(made):
    card = card_of(made)
    (table,) = card.iter("table")
    titles, *rows = (["".join(cell.itertext()) for cell in row] for row in table.iter("tr"))
    assert titles == ["file", "size", "memory to run it", "KL", "tool calls", "grade"]
    sizes = [(made / link.get("href")).stat().st_size for link in table.iter("a")]
    assert sizes == sorted(file.stat().st_size for file in made.glob("*.gguf"))
    variants = {each.files[0]: each for each in read_report(made).variants}
    units = {"kB": 1e3, "MB": 1e6}
    for (file, size, memory, kl, calls, grade), nbytes in zip(rows, sizes, strict=True):
        variant = variants[file]
        for cell, expected in ((size, nbytes), (memory, variant.fit.total_bytes)):
            number, unit = cell.split()
            assert float(number) == round(expected / units[unit], 1)
        assert float(kl) == pytest.approx(variant.evaluation.kl, rel=1e-3)
        assert (calls, grade) == ("not checked", variant.evaluation.grade)
    text = "".join(card.itertext())
    assert f"a context of {variant.fit.context:,} tokens" in text
    assert all(part in text for part in (*variant.evaluation.not_checked, "degraded", "ollama create"))


def test_the_page_plots_and_details_every_file_and_has_no_notes_on_the_run(made, tmp_path):
    out = shutil.copytree(made, tmp_path / "out")
    flags = FLAGS | {"gguf_type": "Q8_0,Q4_0,BF16,F16,Q5_1", "calib": made.parent / "source/config.json"}
    report = qtool.quantize(made.parent / "source", "int4", out, **flags)
    on_the_run = [note for note in report.notes if "were kept" in note or "no effect" in note]
    assert len(on_the_run) == 5
    page, card = ((out / file).read_text() for file in ("qtool-report.html", "README.md"))
    assert [note for note in on_the_run if note in page + card] == []
    assert "near chance" in page and "the type falls back" in page
    plotted = re.findall(r"<text[^>]*>([^<]*)</text>", page.partition("</svg>")[0])
    assert set(flags["gguf_type"].split(",")) <= set(plotted)
    assert page.count('<details class="file">') == page.count('<table class="heat">') == 5


def resized(folder, **files):
    """Returns the models of a report in which each type needs these gigabytes and has this grade and KL."""
    report = read_report(folder)
    report.variants = [each for each in report.variants if each.name in files]
    for variant in report.variants:
        gigabytes, variant.evaluation.grade, variant.evaluation.kl = files[variant.name]
        variant.output_bytes = variant.fit.total_bytes = int(gigabytes * GB)
        variant.fit.reserve_bytes = GB // 10
    return model_files(report)


def test_each_gpu_gets_the_best_file_that_fits_and_no_advice_is_repeated(made):
    advice = recommendations(resized(made, Q4_0=(5.9, "degraded", 0.2), Q8_0=(11.95, "close", 0.02)))
    assert advice.pop("4 GB").startswith("No usable file fits")
    assert advice == {"6 to 12 GB": "Q4_0 (degraded).", "16 GB or more": "Q8_0 (close)."}


def test_neither_a_broken_file_nor_a_needlessly_large_one_is_recommended(made):
    models = resized(made, Q4_0=(3, "broken", 0.9), Q8_0=(5, "lossless", 0.002), BF16=(9, "lossless", 0.0001))
    advice = recommendations(models)
    assert advice.pop("4 GB").startswith("No usable file fits")
    assert advice == {"6 GB or more": "Q8_0 (lossless)."}


def test_every_command_runs_the_smallest_file_with_a_good_grade(made):
    variants = sorted(read_report(made).variants, key=lambda each: each.output_bytes)
    assert variants[0].name == "Q4_0" and variants[0].evaluation.grade in ("lossless", "close")
    commands = "".join(block.text for block in card_of(made).iterfind("pre/code"))
    assert set(re.findall(r"Q\d_0|B?F16", commands)) == {"Q4_0"}


def test_the_card_s_python_loads_the_file_that_its_commands_run(made, tmp_path, monkeypatch):
    download = shutil.copytree(made, tmp_path / "download", ignore=shutil.ignore_patterns("*Q8_0.gguf", "*F16.gguf"))
    monkeypatch.chdir(download)
    names = {}
    exec(card_of(download).find("pre/code[@class='language-python']").text, names)
    assert names["model"].generate(max_new_tokens=1).shape == (1, 2)


def test_files_with_their_own_flags_each_get_their_own_lines(made):
    report = read_report(made)
    report.variants = report.variants[:2]
    for variant, cache in zip(report.variants, ("q8_0", "q4_0"), strict=True):
        variant.running_command += f" --mmproj ./mmproj.gguf -c 128 -ctk {cache}"
    local, from_the_hub = server_commands(model_files(report))
    assert from_the_hub == [
        "llama-server -hf USER/REPO:Q4_0 --jinja -c 128 -ctk q4_0",
        "llama-server -hf USER/REPO:Q8_0 --jinja -c 128 -ctk q8_0",
    ]
    assert local[0].endswith("-Q4_0.gguf --mmproj ./mmproj.gguf --jinja -c 128 -ctk q4_0")


@contextmanager
def as_a_hub(folder):
    """Serves a folder on loopback as the hub's repository USER/REPO, and yields its address."""
    commit = "1" * 40
    listing = [
        {"type": "file", "path": file.name, "oid": hashlib.sha1(file.read_bytes()).hexdigest()}
        for file in sorted(folder.iterdir())
    ]
    answers = {
        "/api/models/USER/REPO/refs": {"branches": [{"name": "main", "targetCommit": commit}]},
        f"/api/models/USER/REPO/tree/{commit}?recursive=true": listing,
    }

    class Hub(SimpleHTTPRequestHandler):
        def translate_path(self, path):
            return str(folder / path.rpartition("/")[2])

        def do_GET(self):
            if self.path not in answers:
                return super().do_GET()
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(answers[self.path]).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


def served(line, folder, environment):
    """Runs a llama-server line, and returns the name of the file that it loaded and its context."""
    port = free_port()
    words = [*shlex.split(line), "--host", "127.0.0.1", "--port", str(port), "--threads", "1"]
    with subprocess.Popen(words, cwd=folder, env=environment) as process:
        try:
            deadline = time.monotonic() + 60
            while process.poll() is None and time.monotonic() < deadline:
                with suppress(httpx.HTTPError):
                    found = httpx.get(f"http://127.0.0.1:{port}/props", trust_env=False).raise_for_status().json()
                    return Path(found["model_path"]).name, found["default_generation_settings"]["n_ctx"]
                time.sleep(0.05)
        finally:
            process.kill()


@needs_llama_cpp
@pytest.mark.parametrize("types", ["Q8_0,Q4_0", "F16,BF16", "Q4_0"])
def test_the_card_s_server_lines_load_their_file_with_the_stated_context(types, tmp_path):
    source = save(family_model("llama", max_position_embeddings=16384), tmp_path / "source")
    report = qtool.quantize(source, "int4", out := tmp_path / "out", gguf_type=types, no_eval=True)
    code = "".join(block.text for block in card_of(out).iter("code") if block.get("class") == "language-sh")
    lines = [line for line in code.splitlines() if line.startswith("llama-server")]
    assert [("-hf" in line.split(), "--jinja" in line) for line in lines] == [(True, True), (False, True)]
    with as_a_hub(out) as address:
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "LLAMA_"))}
        environment |= {"MODEL_ENDPOINT": address, "LLAMA_CACHE": str(tmp_path / "cache"), "HOME": str(tmp_path)}
        for line in lines:
            assert served(line, out, environment) == (report.run.weight_files[0], 8192), line
