"""Shows that a change left the written weights alone: `python tests/support/weight_hashes.py REVISION [SOURCE]`.

Tiny models go through every recipe and layout, once with qtool as it was at a git revision and once as it is now.
The hashes depend on the CPU and on the libraries, so they are made afresh and never stored in the repository.
"""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[2]
DATA = {"device": "cpu", "samples": 64, "seq_len": 128, "no_eval": True}
RECIPES = {
    "mixed": "{scheme: {type: int3}, rules: [{match: down_proj, scheme: {type: fp8}}], rounding: compensated}",
    "head": "{scheme: {type: int4}, layers: [linear, head], rounding: compensated}",
    "everything": "{scheme: {type: int4}, layers: [linear, head, embedding], rounding: compensated}",
    "distilled": "{scheme: {type: int2}, rounding: compensated, distillation_steps: 20}",
}


def save_sources(folder):
    from safetensors.torch import save_file
    from small_models import ARCHITECTURES, DENSE, build, save
    from tiny_configs import tiny_model

    for model_type in ARCHITECTURES:
        save(build(model_type), folder / model_type)
    for model_type in ("mixtral", "gpt_oss", "gemma3", "mamba"):
        save(tiny_model(model_type), folder / model_type)
    save(build("mixtral", **DENSE, num_local_experts=4), folder / "experts")
    save(build(), folder / "bf16", torch.bfloat16)
    save(build(hidden_size=256), folder / "wide")
    save(build(hidden_size=256, tie_word_embeddings=False), folder / "untied", torch.float16)
    save(build(intermediate_size=200), folder / "ragged")
    save_file({"items": torch.randn(90, 33), "top.weight": torch.randn(8, 64)}, folder / "bare.safetensors")
    for name, text in RECIPES.items():
        (folder / f"{name}.yaml").write_text(text)


def jobs(methods):
    for method in methods:
        yield "llama", {"method": method}
        yield "bf16", {"method": method}
    for method in ("int8", "nf4", "nf4-double", "fp8", "fp8-block", "fp6"):
        yield "llama", {"method": method, "rounding": "compensated"}
    for source in ("qwen3", "gemma2", "gemma3_text", "phi3", "gpt2", "gpt_neox", "opt", "ragged", "gemma3", "mamba"):
        yield source, {"method": "awq"}
    for source in ("llama", "mixtral", "gpt_oss"):
        yield from ((source, {"method": method}) for method in ("int4", "best"))
        yield source, {"method": "awq", "rounding": "nearest"}
    for layout in ("awq", "gptq", "mlx", "qtool", "gguf"):
        yield from (("llama", {"method": method, "format": layout}) for method in ("int4", "awq"))
    for layout in ("compressed-tensors", "mlx", "qtool", "gguf"):
        yield from (("experts", {"method": method, "format": layout}) for method in ("int4", "awq"))
    yield from (("experts", {"method": method}) for method in ("nf4", "fp8-static", "w8a8", "nvfp4", "mxfp4"))
    yield "experts", {"method": "fp8-static", "rounding": "nearest", "kv_cache": "fp8"}
    yield "experts", {"method": "awq", "gguf_type": "Q4_0,Q8_0"}
    for gguf_type in ("Q4_K", "Q4_0", "Q4_1", "Q8_0"):
        yield from ((source, {"method": "gptq", "gguf_type": gguf_type}) for source in ("wide", "untied"))
    for recipe in RECIPES:
        yield from ((source, {"recipe": f"{recipe}.yaml"}) for source in ("llama", "untied"))
    yield "llama", {"method": "awq", "bits": 3.5}
    yield "untied", {"method": "int4", "max_size": "900kB"}
    yield "untied", {"method": "gptq", "max_size": "600kB", "format": "qtool"}
    yield "llama", {"method": "gptq", "shard_size": "200kB", "skip": ["layers.1.*.k_proj"]}
    yield from (("bare.safetensors", {"method": method}) for method in ("int4", "embedding-int4"))


def hashes(only, methods):
    """Through the public API alone, so that any revision can run it. The sources are in the working directory."""
    import qtool

    found = {}
    for source, flags in jobs(methods):
        if not source.startswith(only):
            continue
        with tempfile.TemporaryDirectory() as place:
            try:
                qtool.quantize(source, output=f"{place}/out", **DATA, **flags)
            except qtool.InputError as refusal:
                found[f"{source} {flags}"] = [str(refusal), None]
                print(f"refused: {source} {flags}")
                continue
            files = sorted(Path(place, "out").glob("model*"))
            weights = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
            found[f"{source} {flags}"] = [weights, json.loads(Path(place, "out/config.json").read_text())]
    for method in ("int4", "nf4", "awq", "gptq", "best"):
        torch.manual_seed(0)
        module = torch.nn.Sequential(torch.nn.Linear(40, 64), torch.nn.ReLU(), torch.nn.Linear(64, 24))
        packed = qtool.quantize_module(module, method, calibration=torch.randn(2, 300, 40).unbind())
        content = b"".join(tensor.numpy().tobytes() for tensor in packed.state_dict().values())
        found[f"module {method}"] = [hashlib.sha256(content).hexdigest(), None]
    return found


def compare_with(revision, only=""):
    with tempfile.TemporaryDirectory() as scratch:
        old, sources = Path(scratch, "old"), Path(scratch, "sources")
        subprocess.run(["git", "clone", "--quiet", ROOT, old], check=True)
        subprocess.run(["git", "-C", old, "checkout", "--quiet", revision], check=True)
        save_sources(sources)
        methods = sorted(path.stem for path in old.glob("recipes/*.yaml"))
        runs = [
            subprocess.Popen(
                [sys.executable, "-P", __file__, "--hash", Path(scratch, f"{checkout.name}.json"), only, *methods],
                cwd=sources,
                env=os.environ | {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1"},
            )
            for checkout in (old, ROOT)
        ]
        if any([run.wait() for run in runs]):  # noqa: C419
            return "A run failed."
        before, after = (json.loads(Path(scratch, f"{checkout.name}.json").read_text()) for checkout in (old, ROOT))
    changed = [job for job in before if before[job] != after[job]]
    for job in changed:
        print(f"{'weights' if before[job][0] != after[job][0] else 'config'} changed: {job}")
    print(f"{len(before) - len(changed)} of {len(before)} jobs wrote the same weights and config as {revision}.")
    return 1 if changed else 0


if __name__ == "__main__":
    if sys.argv[1:2] == ["--hash"]:
        Path(sys.argv[2]).write_text(json.dumps(hashes(sys.argv[3], sys.argv[4:])))
    else:
        sys.exit(compare_with(*sys.argv[1:3]) if sys.argv[1:] else __doc__)
