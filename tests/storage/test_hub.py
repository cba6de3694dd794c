"""Hub sources, against a stand-in hub on loopback."""

import hashlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from small_models import build, save, weight_bytes

import qtool
from qtool.storage.hub import download

COMMIT = "c0ffee" + "0" * 34
SHORT = ["--seq-len", "32", "--eval-samples", "2", "--max-kl", "10"]
TOKEN = "made-up-token-for-tests"


@pytest.fixture
def hub(tmp_path):
    folder = save(build(), tmp_path / "repository", max_shard_size="600KB")
    (folder / "pytorch_model.bin").write_text("never needed")
    (folder / "model.nemo").write_text("never needed")
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    fetched, faults = set(), {}  # each list of faults is for the next requests whose path holds its key

    def listed(name, content):
        large = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 1}
        return {"type": "file", "path": name, "size": len(content), "oid": name, "lfs": large}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path, status, headers = self.path.partition("?")[0], 200, {}
            name = path.removeprefix(f"/acme/tiny/resolve/{COMMIT}/")
            if path in ("/api/models/acme/tiny", "/api/models/acme/tiny/revision/v1"):
                body = json.dumps({"id": "acme/tiny", "sha": COMMIT}).encode()
            elif path == f"/api/models/acme/tiny/tree/{COMMIT}":
                body = json.dumps([listed(*file) for file in files.items()]).encode()
            elif name in files:
                body = files[name]
                headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(body).hexdigest()}
                if span := self.headers["Range"]:
                    first, last = span.removeprefix("bytes=").split("-")
                    status, body = 206, body[int(first) : int(last or len(body)) + 1]
                elif self.command == "GET":
                    fetched.add(name)
            else:
                status, body = 404, b""
            asked = f"header:{name}" if self.headers["Range"] == "bytes=0-100000" else path
            whole = self.command == "GET" and not self.headers["Range"]
            matching = (left for key, left in faults.items() if (key in path and whole) or key == asked)
            fault = next((left.pop() for left in matching if left), None)
            if callable(fault):
                fault = fault()
            if fault == "silence":
                return time.sleep(1.5)
            if isinstance(fault, int):
                status, body = fault, b""
                headers = {"Retry-After": 0, "X-Error-Message": f"Not for {self.headers['Authorization']}"}
            self.send_response(status)
            for key, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(key, value)
            self.end_headers()
            body = {"cut": body[: len(body) // 2], "garbled": body[:-4] + bytes(4)}.get(fault, body)
            if fault == "stall":
                self.wfile.write(body[: len(body) // 2])
                return time.sleep(20)
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *args):
            pass

    def start(*arguments, **variables):
        endpoint = f"http://127.0.0.1:{server.server_port}"
        inherited = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        environment = inherited | {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path / "cache"), "HF_TOKEN": TOKEN}
        environment |= {"HF_HUB_DOWNLOAD_TIMEOUT": "1", **variables}
        command = [sys.executable, "-m", "qtool", *arguments, "--json"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, cwd=tmp_path, env=environment, text=True, **pipes)

    def run(*arguments, **variables):
        process = start(*arguments, **variables)
        out, err = process.communicate()
        assert TOKEN not in out + err
        assert "Traceback" not in err
        return process.returncode, json.loads(out)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield SimpleNamespace(
            run=run, start=start, fetched=fetched, files=set(files), served=files, faults=faults, folder=folder
        )
        server.shutdown()


@pytest.mark.slow
def test_a_plan_fetches_no_weights_and_a_run_only_what_it_needs(hub, tmp_path):
    job = ["acme/tiny", "--method", "int4", "--no-eval"]
    code, planned = hub.run("plan", *job, "--revision", "v1")
    assert (code, planned["revision"]) == (0, COMMIT)
    assert not any(name.endswith(".safetensors") for name in hub.fetched)
    code, made = hub.run("quantize", *job)
    assert (code, made["output_bytes"]) == (0, planned["output_bytes"])
    assert hub.files - hub.fetched == {"pytorch_model.bin", "model.nemo"}
    code, offline = hub.run("quantize", *job, "-o", "again", HF_HUB_OFFLINE="1")
    assert (code, offline["revision"]) == (0, COMMIT)
    for revision in ("main", "v1"):
        assert hub.run("plan", *job, "--revision", revision, HF_HUB_OFFLINE="1")[1]["revision"] == COMMIT
    assert weight_bytes(tmp_path / "again") == weight_bytes(tmp_path / "out")


@pytest.mark.parametrize(
    ("arguments", "variables", "code", "message"),
    [
        (["acme/absent"], {}, 2, "no such model"),
        (["acme/tiny", "--revision", "v2"], {}, 2, "at revision 'v2'"),
        (["acme/tiny"], {"HF_HUB_OFFLINE": "1"}, 3, "Check the network"),
    ],
)
@pytest.mark.mostly_slow
def test_a_model_that_cannot_be_had_says_why(arguments, variables, code, message, hub, tmp_path):
    found, document = hub.run("quantize", *arguments, **variables)
    assert found == code
    assert message in document["error"]
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_passing_faults_of_the_hub_change_nothing(hub, tmp_path):
    hub.faults.update({"/tree/": ["silence"], "/api/": [429, "silence"], "model-00001": ["garbled", "cut", 503]})
    code, made = hub.run("quantize", "acme/tiny", "--method", "int4", "--no-eval")
    assert (code, any(hub.faults.values())) == (0, False), made
    qtool.quantize(hub.folder, "int4", tmp_path / "direct", no_eval=True)
    assert weight_bytes(tmp_path / "out") == weight_bytes(tmp_path / "direct")
    assert not any(TOKEN.encode() in path.read_bytes() for path in (tmp_path / "out").iterdir())


@pytest.mark.parametrize(
    ("key", "fault", "message"),
    [("/api/", 429, "HTTP 429"), ("/api/", "silence", "timed out"), ("model-00001", "garbled", "arrived damaged")],
)
@pytest.mark.slow
def test_lasting_faults_of_the_hub_are_the_machine_s(key, fault, message, hub, tmp_path):
    hub.faults[key] = [fault] * 100
    code, document = hub.run("quantize", "acme/tiny", "--method", "int4", "--no-eval")
    assert (code, message in document["error"], (tmp_path / "out").exists()) == (3, True, False), document


def test_a_token_that_is_typed_by_mistake_is_not_repeated(command):
    token = "hf_" + "x" * 34
    for source in (f"https://me:{token}@example.invalid/acme/tiny", f"./{token}"):
        done = command("quantize", source, "--json")
        assert (done.code, token in done.out + done.err) == (2, False)


def test_a_fault_of_hf_xet_is_the_machine_s(monkeypatch):
    def fail(*arguments, **options):
        raise RuntimeError("Data processing error: CAS service error")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", fail)
    with pytest.raises(qtool.MachineError, match=r"CAS service.*HF_HUB_DISABLE_XET"):
        download("acme/tiny", COMMIT, "model.safetensors")


@pytest.mark.slow
def test_an_adapter_on_the_hub_is_a_source(hub, source, tmp_path):
    import peft
    from transformers import AutoModelForCausalLM

    settings = peft.LoraConfig(r=4, init_lora_weights=False)
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(source), settings).save_pretrained(tmp_path / "lora")
    hub.served.clear()
    hub.served.update({path.name: path.read_bytes() for path in (tmp_path / "lora").iterdir()})
    code, report = hub.run("quantize", "acme/tiny", "--method", "int8", "--no-eval")
    assert (code, report["source"], report["adapter"], report["adapter_revision"]) == (
        0,
        str(source),
        "acme/tiny",
        COMMIT,
    )
    qtool.quantize(tmp_path / "lora", "int8", tmp_path / "local", no_eval=True)
    assert weight_bytes(tmp_path / "out") == weight_bytes(tmp_path / "local")


@pytest.mark.slow
def test_a_run_rounds_the_first_shard_while_the_last_is_on_its_way(hub, tmp_path):
    shards = sorted(name for name in hub.files if name.endswith(".safetensors"))
    seen = []

    def hold_back():
        for _ in range(600):
            if list(tmp_path.glob(".*/progress.json")):
                return seen.append("a block was finished")
            time.sleep(0.1)

    hub.faults[shards[-1]] = [hold_back]
    code, made = hub.run("quantize", "acme/tiny", "--method", "int4", *SHORT, HF_HUB_DOWNLOAD_TIMEOUT="90")
    assert (code, seen) == (0, ["a block was finished"]), made
    direct = qtool.quantize(hub.folder, "int4", tmp_path / "direct", seq_len=32, eval_samples=2, max_kl=10)
    assert weight_bytes(tmp_path / "out") == weight_bytes(tmp_path / "direct")
    assert made["evaluation"]["kl"] == pytest.approx(direct.evaluation.kl)


@pytest.mark.slow
@pytest.mark.parametrize("status", [401, 403])
def test_a_refusal_of_a_later_shard_leaves_the_finished_blocks(status, hub, tmp_path):
    def refuse_once_a_block_is_done():
        for _ in range(600):
            if list(tmp_path.glob(".*/progress.json")):
                return status
            time.sleep(0.1)

    hub.faults[max(name for name in hub.files if name.endswith(".safetensors"))] = [refuse_once_a_block_is_done]
    job = ["quantize", "acme/tiny", "--method", "int4", "--no-eval"]
    assert hub.run(*job, HF_HUB_DOWNLOAD_TIMEOUT="90")[0] == 2
    code, made = hub.run(*job)
    assert code == 0 and "Resumed" in "".join(made["notes"])


def test_a_busy_answer_for_a_shard_s_header_is_retried(hub):
    shard = min(name for name in hub.files if name.endswith(".safetensors"))
    hub.faults[f"header:{shard}"] = [503]
    assert hub.run("plan", "acme/tiny", "--method", "int4", "--no-eval")[0] == 0
    assert hub.faults[f"header:{shard}"] == []


@pytest.mark.parametrize("sent", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)])
def test_an_interrupted_download_leaves_no_partial_file_behind(sent, hub, tmp_path):
    """A killed process cannot clean up, so the next run does."""
    job = ["quantize", "acme/tiny", "--method", "int4", "--no-eval"]
    hub.faults[min(name for name in hub.files if name.endswith(".safetensors"))] = ["stall"]
    process = hub.start(*job, HF_HUB_DOWNLOAD_TIMEOUT="60")
    while not list(tmp_path.rglob("*.incomplete")) or any(hub.faults.values()):
        assert process.poll() is None
        time.sleep(0.05)
    process.send_signal(sent)
    process.communicate()
    if sent == signal.SIGKILL:
        assert hub.run(*job)[0] == 0
    assert list(tmp_path.rglob("*.incomplete")) == []
