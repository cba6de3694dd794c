"""Maps a report's key for an inference engine, such as "vllm", to its display name."""

_TITLES = {"vllm": "vLLM", "mlx": "mlx-lm", "qtool": "qtool.load"}


def loader_title(key: str) -> str:
    return _TITLES.get(key, key)
