"""Answers the engine check's probe with mlx-lm. It reads JSON from standard input, and prints JSON."""

import json
import sys
import time
from importlib.metadata import version
from itertools import pairwise
from typing import Any


def answer(request: dict[str, Any]) -> dict[str, Any]:
    import mlx.core as mx
    from mlx_lm import load
    from mlx_lm.generate import maybe_quantize_kv_cache
    from mlx_lm.models.cache import make_prompt_cache

    loaded: Any = load(request["folder"])
    model, tokenizer = loaded

    def new_cache() -> list[Any]:
        cache = make_prompt_cache(model, request["max_kv_size"])
        maybe_quantize_kv_cache(cache, quantized_kv_start=0, kv_group_size=64, kv_bits=request["kv_bits"])
        return cache

    def log_probabilities(ids: list[int], cache: list[Any]) -> Any:
        logits = model(mx.array([ids]), cache=cache)[0, -1].astype(mx.float32)
        return logits - mx.logsumexp(logits)

    cache = new_cache()
    predictions = []
    for start, end in pairwise([0, *request["positions"]]):
        found = log_probabilities(request["ids"][start:end], cache)
        likeliest: Any = mx.argsort(-found)[: request["listed_tokens"]]
        predictions.append(list(zip(likeliest.tolist(), found[likeliest].tolist(), strict=True)))
    cache = new_cache()
    started = time.monotonic()
    timed = request["ids"][: request["timed_tokens"]]
    for token in timed:
        mx.eval(log_probabilities([token], cache))
    return {
        "tokens_per_second": len(timed) / (time.monotonic() - started),
        "version": version("mlx-lm"),
        "ids": tokenizer.encode(request["text"]),
        "words": tokenizer.decode(request["word_ids"]),
        "predictions": predictions,
    }


if __name__ == "__main__":
    print(json.dumps(answer(json.load(sys.stdin))))
