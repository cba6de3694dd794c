"""What people call the loaders that a report names by their keys."""

_TITLES = {"vllm": "vLLM", "mlx": "mlx-lm", "qtool": "qtool.load"}


def loader_title(key: str) -> str:
    return _TITLES.get(key, key)
