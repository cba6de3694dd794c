"""Hub sources, against a stand-in hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from small_models import build, save

COMMIT = "c0ffee" + "0" * 34


@pytest.fixture
def hub(tmp_path):
    folder = save(build(), tmp_path / "repository", max_shard_size="600KB")
    (folder / "pytorch_model.bin").write_text("never needed")
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    fetched = set()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path, status, headers = self.path.partition("?")[0], 200, {}
            name = path.removeprefix(f"/acme/tiny/resolve/{COMMIT}/")
            if path in ("/api/models/acme/tiny", "/api/models/acme/tiny/revision/v1"):
                body = json.dumps({"id": "acme/tiny", "sha": COMMIT}).encode()
            elif path == f"/api/models/acme/tiny/tree/{COMMIT}":
                body = json.dumps(
                    [{"type": "file", "path": n, "size": len(c), "oid": n} for n, c in files.items()]
                ).encode()
            elif name in files:
                body = files[name]
                headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(body).hexdigest()}
                if span := self.headers["Range"]:
                    first, last = map(int, span.removeprefix("bytes=").split("-"))
                    status, body = 206, body[first : last + 1]
                elif self.command == "GET":
                    fetched.add(name)
            else:
                status, body = 404, b""
            self.send_response(status)
            for key, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(key, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *args):
            pass

    def run(*arguments, **variables):
        endpoint = f"http://127.0.0.1:{server.server_port}"
        inherited = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        environment = inherited | {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path / "cache"), **variables}
        command = [sys.executable, "-m", "qtool", *arguments, "--json"]
        done = subprocess.run(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, check=False)
        return done.returncode, json.loads(done.stdout)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield SimpleNamespace(run=run, fetched=fetched, files=set(files))
        server.shutdown()


def test_a_plan_fetches_no_weights_and_a_run_only_what_it_needs(hub):
    job = ["acme/tiny", "--method", "int4", "--no-eval"]
    code, planned = hub.run("plan", *job, "--revision", "v1")
    assert (code, planned["revision"]) == (0, COMMIT)
    assert not any(name.endswith(".safetensors") for name in hub.fetched)
    code, made = hub.run("quantize", *job)
    assert (code, made["output_bytes"]) == (0, planned["output_bytes"])
    assert hub.files - hub.fetched == {"pytorch_model.bin"}
    code, offline = hub.run("quantize", *job, "-o", "again", HF_HUB_OFFLINE="1")
    assert (code, offline["files"]) == (0, made["files"])


@pytest.mark.parametrize(
    ("arguments", "variables", "code", "message"),
    [
        (["acme/absent"], {}, 2, "no such model"),
        (["acme/tiny", "--revision", "v2"], {}, 2, "at revision 'v2'"),
        (["acme/tiny"], {"HF_HUB_OFFLINE": "1"}, 3, "Check the network"),
    ],
)
def test_a_model_that_cannot_be_had_says_why(arguments, variables, code, message, hub, tmp_path):
    found, document = hub.run("quantize", *arguments, **variables)
    assert found == code
    assert message in document["error"]
    assert not (tmp_path / "out").exists()
