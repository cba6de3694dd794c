"""Pools an embedding model's hidden states into one vector, as its sentence-transformers folder specifies."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from qtool.common.errors import InputError
from qtool.storage.checkpoint import CONFIG_FILE, Checkpoint, read_json
from qtool.storage.sentence_stages import SENTENCE_MODULES_FILE, sentence_stages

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
"""Pooling functions by (`pooling_mode` value, legacy flag), in the order in which their results are concatenated."""


class UnknownStage(InputError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"The folder's {SENTENCE_MODULES_FILE} has {what}, which qtool cannot run, so it cannot grade the model. "
            "With --no-eval, any --format but gguf and mlx copies that stage unchanged."
        )
        self.what = what


class SentencePooling:
    """Pools unpadded states [samples, tokens, width] as sentence-transformers does, by default by their mean."""

    def __init__(self, folder: Path) -> None:
        stages = [stage for stage in sentence_stages(folder) if stage.kind not in _BEFORE_POOLING]
        is_listed = bool(stages) and stages[0].kind == "Pooling"
        unlisted = next((path.parent for path in sorted(folder.glob(f"*_Pooling/{CONFIG_FILE}"))), None)
        home = folder / stages.pop(0).path if is_listed else unlisted
        self.settings = read_json(home / CONFIG_FILE) if home else {}
        self.modes = _modes(self.settings)
        self.later_stages = [stage.kind for stage in stages]
        if unknown := next((kind for kind in self.later_stages if kind not in _AFTER_POOLING), None):
            raise UnknownStage(f"the stage {unknown}")
        self._steps = [_AFTER_POOLING[stage.kind](folder / stage.path) for stage in stages]

    def __call__(self, states: Tensor) -> Tensor:
        if states.dim() != 3:
            return states.flatten(1)
        pools = {name: pool for (name, _), pool in _MODES.items()}
        vectors = torch.cat([pools[mode](states) for mode in self.modes], 1)
        for step in self._steps:
            vectors = step(vectors)
        return vectors


def is_embedder(folder: Path) -> bool:
    return (folder / SENTENCE_MODULES_FILE).exists() and compared_tokens(folder) is None


def compared_tokens(folder: Path) -> tuple[int, int | None] | None:
    """Returns an LLM reranker's ("true", "false") token ids, whose logit difference is its score, or else None."""
    stage = next((stage for stage in sentence_stages(folder) if stage.kind == "LogitScore"), None)
    if stage is None:
        return None
    file = folder / stage.path / CONFIG_FILE
    relevant, irrelevant = (read_json(file).get(key) for key in ("true_token_id", "false_token_id"))
    if not (isinstance(relevant, int) and isinstance(irrelevant, int | None)):
        raise InputError(f"{file} does not give true_token_id and false_token_id as numbers. Fix it.")
    return relevant, irrelevant


def _modes(settings: dict[str, Any]) -> list[str]:
    named = settings.get("pooling_mode") or [name for name, switch in _MODES if settings.get(f"pooling_mode_{switch}")]
    modes = [named] if isinstance(named, str) else named
    if unknown := next((mode for mode in modes if mode not in dict(_MODES.keys())), None):
        raise UnknownStage(f"{unknown} pooling")
    return modes or ["mean"]


def _dense(folder: Path) -> Step:
    settings = read_json(folder / CONFIG_FILE)
    tensors = _tensors(folder, "linear.weight")
    named = str(settings.get("activation_function", "torch.nn.Tanh"))
    activation = getattr(torch.nn, named.rpartition(".")[2], None) if named.startswith("torch.") else None
    if activation is None:
        raise UnknownStage(f"a dense stage with the activation {named}")
    for key in ("module_input_name", "module_output_name"):
        if settings.get(key) not in (None, "sentence_embedding"):
            raise UnknownStage(f"a dense stage with {key} = {settings[key]}")

    def step(vectors: Tensor) -> Tensor:
        outputs = activation()(functional.linear(vectors, tensors["linear.weight"], tensors.get("linear.bias")))
        if not settings.get("use_residual"):
            return outputs
        return outputs + (vectors @ tensors["residual.weight"].T if "residual.weight" in tensors else vectors)

    return step


def _layer_norm(folder: Path) -> Step:
    tensors = _tensors(folder, "norm.weight")
    weight = tensors["norm.weight"]
    return lambda vectors: functional.layer_norm(vectors, weight.shape, weight, tensors.get("norm.bias"))


def _tensors(folder: Path, needed: str) -> dict[str, Tensor]:
    checkpoint = Checkpoint.open(folder) if folder.is_dir() else None
    if checkpoint is None or needed not in checkpoint.specs:
        raise InputError(f"{folder} has no {needed}. Fetch the model again.")
    return {name: checkpoint.read(name).float() for name in checkpoint.specs}


_BEFORE_POOLING = ("Transformer", "LogitScore")
_AFTER_POOLING: dict[str, Callable[[Path], Step]] = {
    "Dense": _dense,
    "LayerNorm": _layer_norm,
    "Normalize": lambda folder: functional.normalize,
    "Dropout": lambda folder: lambda vectors: vectors,
}
