"""Changing finished folders, and reading what `verify` makes of them."""

import hashlib
import json

LAYER = "model.layers.1.mlp.down_proj"


def failures(verdict):
    assert verdict.ok == all(check.status != "failed" for check in verdict.checks)
    return {check.name: check.detail for check in verdict.checks if check.status == "failed"}


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def reseal(folder):
    """Make the checksums fit the damage, so that the deeper checks must find it."""
    sums = {
        p.name: hashlib.sha256(p.read_bytes()).hexdigest() for p in folder.iterdir() if p.name != "qtool-report.json"
    }
    edit_json(folder / "qtool-report.json", lambda report: report.update(files=sums, seal="0" * 64))
    text = (folder / "qtool-report.json").read_text()
    (folder / "qtool-report.json").write_text(text.replace("0" * 64, hashlib.sha256(text.encode()).hexdigest()) + "\n")


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
