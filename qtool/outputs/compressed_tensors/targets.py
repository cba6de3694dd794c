"""Writes and resolves a config's `targets` and `ignore` lists, so that transformers and vLLM read them alike."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from qtool.model.layers import Layer
from qtool.model.structure.skeleton import Skeleton
from qtool.numeric.format import Format
from qtool.outputs.compressed_tensors import schemes
from qtool.outputs.layout import by_format, float_linears


def config_groups(formats: Mapping[str, Format], outline: Skeleton) -> list[dict[str, Any]]:
    dense, of_experts = outline.split_by_expert(formats)
    embeddings = {name: format for name, format in dense.items() if outline.layers[name].kind == "embedding"}
    by_scheme = by_format({name: format for name, format in dense.items() if name not in embeddings})
    # Loaders resolve overlapping targets differently, so several schemes get exact, disjoint names.
    is_alone = len(by_scheme) == 1
    groups = []
    for format, names in by_scheme.items():
        aliases = [outline.text_only_names[name] for name in names if name in outline.text_only_names]
        targets = ["Linear"] if is_alone else list(dict.fromkeys([*names, *aliases, *_stored_names(names, outline)]))
        # In vLLM the head is no Linear, and wrappers move it.
        has_head = any(outline.layers[name].kind == "head" for name in names)
        groups.append(schemes.group(format, [*targets, "re:.*lm_head$"] if has_head else targets))
    # Some of vLLM's classes give their one embedding no name to go by, and wrappers move it.
    is_only_one = sum(layer.kind == "embedding" for layer in outline.layers.values()) == 1
    for name, format in embeddings.items():
        groups.append(schemes.group(format, ["Embedding" if is_only_one else rf"re:.*\.{name.rpartition('.')[2]}$"]))
    # transformers finds the experts' group by a pattern that has the word in it.
    for format, names in by_format(of_experts).items():
        holders = "|".join(dict.fromkeys(outline.layers[name].experts_module.rpartition(".")[2] for name in names))
        groups.append(schemes.group(format, [rf"re:.*\.(?P<experts>{holders})\.\d+\.\w+$"]))
    return groups


def ignored(formats: Mapping[str, Format], outline: Skeleton) -> list[str]:
    names = float_linears(formats, outline)
    has_float_head = "lm_head" in names and bool(outline.text_only_names or outline.towers)
    names += [*_stored_names(names, outline), *_bare_matrices(outline), *(["re:.*lm_head$"] if has_float_head else [])]
    return list(dict.fromkeys(names))


def group_of(config: Mapping[str, Any], layer: Layer) -> Mapping[str, Any] | None:
    """Returns the layer's config group as compressed-tensors resolves it. Of groups with one target, the last wins."""
    if _best_target(layer, config.get("ignore") or []):
        return None
    by_target = {target: group for group in config["config_groups"].values() for target in group["targets"]}
    return by_target.get(_best_target(layer, by_target))


def _stored_names(names: Iterable[str], outline: Skeleton) -> list[str]:
    """Returns the checkpoint's names for linear layers. vLLM uses those, while transformers may rename them."""
    layers = (outline.layers[name] for name in names if name in outline.layers)
    return [outline.stored[layer.weight_key].removesuffix(".weight") for layer in layers if layer.kind == "linear"]


def _bare_matrices(outline: Skeleton) -> list[str]:
    """Lists matrices that are plain parameters in transformers but linear layers in vLLM, such as MoE routers."""
    keys = (key for key, shape in outline.shapes.items() if len(shape) == 2 and key.endswith(".weight"))
    bare = (key for key in keys if key.removesuffix(".weight") not in outline.layers)
    return [outline.stored[key].removesuffix(".weight") for key in bare]


def _best_target(layer: Layer, targets: Collection[str]) -> str | None:
    """Returns the target that matches a layer: its name, else the alphabetically first regex, else its class."""
    if layer.name in targets:
        return layer.name
    patterns = [each for each in targets if each.startswith("re:") and re.match(each.removeprefix("re:"), layer.name)]
    own_class = "Embedding" if layer.kind == "embedding" else "Linear"
    return min(patterns, default=own_class if own_class in targets else None)
