"""How an embedder turns its tokens' states into one vector, as a sentence-transformers folder states it."""

import json
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from qtool.common.errors import InputError, first_line
from qtool.common.validation import read_text
from qtool.storage.checkpoint import CONFIG_FILE, JSON_LIMIT_BYTES, Checkpoint, read_json
from qtool.storage.side_files import SENTENCE_MODULES_FILE

Step = Callable[[Tensor], Tensor]


def _weighted_mean(states: Tensor) -> Tensor:
    places = torch.arange(1, states.shape[1] + 1, dtype=states.dtype)
    return (places / places.sum()) @ states


_MODES: dict[tuple[str, str], Step] = {
    ("cls", "cls_token"): lambda states: states[:, 0],
    ("max", "max_tokens"): lambda states: states.amax(1),
    ("mean", "mean_tokens"): lambda states: states.mean(1),
    ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens"): lambda states: states.sum(1) / states.shape[1] ** 0.5,
    ("weightedmean", "weightedmean_tokens"): _weighted_mean,
    ("lasttoken", "lasttoken"): lambda states: states[:, -1],
}
"""By the name in `pooling_mode`, and by the older switch, in the order in which several are joined."""


class Pooling:
    """The mean, where the folder says nothing. States come unpadded, as [samples, tokens, width]."""

    def __init__(self, folder: Path) -> None:
        stated = next((read_json(path) for path in sorted(folder.glob(f"*_Pooling/{CONFIG_FILE}"))), {})
        named = stated.get("pooling_mode") or []
        named = [named] if isinstance(named, str) else named
        chosen = [name for name, switch in _MODES if name in named or stated.get(f"pooling_mode_{switch}")]
        self.modes = chosen or ["mean"]
        self._pools = [pool for (name, _), pool in _MODES.items() if name in self.modes]
        self.dense_layers = [_dense(place) for place in _dense_folders(folder)]

    def __call__(self, states: Tensor) -> Tensor:
        if states.dim() != 3:
            return states.flatten(1)
        vectors = torch.cat([pool(states) for pool in self._pools], 1)
        for layer in self.dense_layers:
            vectors = layer(vectors)
        return vectors


def _dense_folders(folder: Path) -> list[Path]:
    file = folder / SENTENCE_MODULES_FILE
    try:
        modules = json.loads(read_text(file, "file", JSON_LIMIT_BYTES)) if file.exists() else []
        return [folder / module["path"] for module in modules if module["type"].endswith(".Dense")]
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"{file} is no list of modules ({first_line(error)}). Fetch it again.") from error


def _dense(folder: Path) -> Step:
    named = str(read_json(folder / CONFIG_FILE).get("activation_function", "Tanh"))
    activation = getattr(torch.nn, named.rpartition(".")[2], torch.nn.Identity)()
    checkpoint = Checkpoint.open(folder)
    weight, bias = (
        checkpoint.read(n).float() if n in checkpoint.specs else None for n in ("linear.weight", "linear.bias")
    )
    if weight is None:
        raise InputError(f"{folder} has no linear.weight. Fetch the model again.")
    return lambda vectors: activation(torch.nn.functional.linear(vectors, weight, bias))
