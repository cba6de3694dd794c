"""Writes and reads the kind of folder that `mlx_lm.convert --quantize` produces."""

import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mode
from typing import Any, ClassVar

import torch
from torch import Tensor

from qtool.common.errors import InputError
from qtool.model.layers import Layer
from qtool.model.pooling import is_embedder
from qtool.model.structure.float_parts import barred_layers
from qtool.model.structure.running_shape import running_shape
from qtool.model.structure.skeleton import Skeleton
from qtool.model.text_interface import stop_tokens
from qtool.numeric.affine import Affine
from qtool.numeric.cache_formats import MLX_CACHES, CacheFormat
from qtool.numeric.format import Format, Quantized
from qtool.numeric.integer import Integer
from qtool.numeric.packing import pack_words, packed_words, unpack_words
from qtool.outputs.codec import Parts, has_part
from qtool.outputs.layout import Layout, Planned
from qtool.outputs.loader import OPENS, Loader
from qtool.outputs.loader_rules import OWN_LOADING, PACKED
from qtool.outputs.mlx.families import config_for_mlx, family_of, longest_right_context
from qtool.outputs.mlx.names import Renamed, Unstacked, mlx_modules, renamed_modules, stacked_files, stacked_specs
from qtool.outputs.request import Request, Scope
from qtool.outputs.runners import MlxLm, Runner
from qtool.storage.checkpoint import Checkpoint, Header, Spec, main_dtype
from qtool.storage.shards import Shard, lay_out, shard_index

_GROUP_SIZES = (64, 32, 128)
"""The quantization group sizes that MLX supports, with mlx-lm's default first."""
_RENAMED_KEY = "source_modules"
_TEXT_ONLY_KEY = "text_only"


@dataclass(frozen=True)
class Mlx(Layout[Skeleton]):
    renamed: Renamed = field(default_factory=dict)
    loaded: Collection[str] = ()
    """The names of the source tensors that the text model uses. mlx-lm refuses a file with any other."""
    is_text_only: bool = False
    """True if the source has vision or audio towers, which are left out because mlx-lm does not run them."""
    stops: tuple[int, ...] = ()

    name = "mlx"
    codes_part = "weight"
    loader_package = None
    loading_code = OWN_LOADING
    in_memory: ClassVar = {"MLX": PACKED}
    library_name = "mlx"
    budget_embeddings = ("head", "embedding")
    budgets_experts = True
    cache_formats = MLX_CACHES

    @classmethod
    def scope(cls, request: Request[Skeleton]) -> Scope:
        skeleton = request.outline
        family_of(skeleton.model)
        if is_embedder(request.source.folder):
            raise InputError("mlx-lm cannot do the pooling that this model's modules.json asks for. Use --format auto.")
        if request.ranks > 1:
            raise InputError("--tensor-parallel is for vLLM's layouts. Drop it.")
        odd = (name for name, layer in skeleton.layers.items() if layer.columns % min(_GROUP_SIZES))
        barred = dict.fromkeys(odd, "no group size of MLX divides its inputs") | barred_layers(skeleton)
        in_text = set(skeleton.text_keys)
        outside = (name for name, layer in skeleton.layers.items() if layer.weight_key not in in_text)
        barred |= dict.fromkeys(outside, "mlx-lm runs the text part alone")
        return Scope(list(dict.fromkeys([*request.kinds, "embedding", "head"])), barred, group_sizes=_GROUP_SIZES[:2])

    @classmethod
    def planned(cls, request: Request[Skeleton], formats: Mapping[str, Format]) -> Planned:
        skeleton = request.outline
        renamed = renamed_modules(skeleton, family_of(skeleton.model))
        loaded = {skeleton.stored[key] for key in skeleton.text_keys}
        note = "The folder holds the language model alone, since mlx-lm cannot see images."
        stops = tuple(stop_tokens(request.source.folder))
        layout = cls(main_dtype(request.source.checkpoint.specs), renamed, loaded, bool(skeleton.towers), stops)
        return layout, dict(formats), [note] if skeleton.towers else []

    @classmethod
    def opened(cls, folder: Path, config: Mapping[str, Any]) -> tuple[Layout, Checkpoint]:
        checkpoint = Unstacked.of(Checkpoint.open(folder), config.get(_RENAMED_KEY, {}))
        return cls(main_dtype(checkpoint.specs), is_text_only=bool(config.get(_TEXT_ONLY_KEY))), checkpoint

    @property
    def leaves_out_parts(self) -> bool:
        return self.is_text_only

    def stored(self, format: Format) -> Format:
        return Affine.of(format.bits, format.group_size, self.dtype)

    def objection(self, layer: Layer, format: Format) -> str | None:
        if not isinstance(format, Integer) or format.group_size not in _GROUP_SIZES:
            return f"it holds only integers in groups of 32, 64 or 128, not {format}"
        return None

    def model_objection(self, outline: Skeleton, formats: Mapping[str, Format]) -> str | None:
        if name := outline.odd_expert(formats):
            return f"it keeps a layer's experts in one tensor of one scheme, and {name} would differ"
        return None

    def runs_on(self, outline: Skeleton, formats: Mapping[str, Format]) -> dict[str, Loader]:
        claims = [("mlx-lm opens it, on Linux", True), ("and on a Mac", False)]
        if limit := longest_right_context(outline.model.config):
            claims.append((f"computes this model only for texts of up to {limit} tokens", True))
        return {"mlx": Loader(claims), "qtool": OPENS}

    def runner(self, outline: Skeleton, formats: Mapping[str, Format], dtype: torch.dtype) -> Runner:
        return MlxLm(value_bytes=dtype.itemsize, longest_context=longest_right_context(outline.model.config))

    def cautions(self, outline: Skeleton, formats: Mapping[str, Format]) -> list[str]:
        limit = longest_right_context(outline.model.config)
        return [f"Keep texts within {limit} tokens: past that, mlx-lm's output is wrong."] if limit else []

    def commands(self, folder: str, files: list[str]) -> dict[str, str]:
        program = "server" if self.cache_format else "chat"  # the chat program has no flag for the cache's type
        return {"mlx": f"mlx_lm.{program} --model {shlex.quote(folder)}"}

    def cache_objection(self, skeleton: Skeleton, format: CacheFormat) -> str | None:
        if cause := super().cache_objection(skeleton, format):
            return cause
        has_windows = any(layer.window for layer in running_shape(skeleton).attention)
        return "mlx-lm cannot quantize a sliding window's cache" if has_windows else None

    def specs(self, layer: Layer, format: Format) -> Header:
        grid = Spec(self.dtype, format.grid_shape(layer.rows, layer.columns))
        codes = Spec(torch.uint32, (layer.rows, packed_words(layer.columns, format.bits)))
        return {"weight": codes, "scales": grid, "biases": grid}

    def float_specs(self, name: str, spec: Spec) -> Header:
        return {name: spec} if name in self.loaded else {}

    def files(self, specs: Header, limit: int | None) -> list[Shard]:
        return stacked_files(specs, self.renamed, limit)

    def index(self, specs: Header, limit: int | None) -> dict[str, Any] | None:
        stacked = stacked_specs(specs, self.renamed)
        return shard_index(stacked, lay_out(stacked, limit))

    def pack(self, quantized: Quantized) -> dict[str, Tensor]:
        words = pack_words(quantized.codes, quantized.format.bits).cpu().view(torch.uint32)
        return {"weight": words, "scales": quantized.grid["scales"], "biases": -quantized.grid["minimums"]}

    def unpack(self, layer: Layer, format: Format, parts: Parts) -> Quantized:
        codes = unpack_words(parts("weight").view(torch.int32), format.bits, layer.columns)
        return Quantized(format, codes, {"scales": parts("scales"), "minimums": -parts("biases")})

    def describe(self, formats: Mapping[str, Format], outline: Skeleton) -> dict[str, Any]:
        own = {_RENAMED_KEY: self.renamed, _TEXT_ONLY_KEY: self.is_text_only}
        return self._quantization(formats, outline) | {key: value for key, value in own.items() if value}

    def config_additions(self, formats: Mapping[str, Format], outline: Skeleton) -> dict[str, Any]:
        added = config_for_mlx(outline.model.config)
        if self.stops:  # mlx-lm reads them only at the top level
            added["eos_token_id"] = list(self.stops) if len(self.stops) > 1 else self.stops[0]
        return added | {"quantization": self._quantization(formats, outline)}

    def unreadable(self, config: Mapping[str, Any]) -> str | None:
        modes = {each.get("mode", "affine") for each in (config, *config.values()) if isinstance(each, Mapping)}
        return f"MLX's {min(modes - {'affine'})} mode" if modes - {"affine"} else None

    def described_format(self, config: Mapping[str, Any], layer: Layer, parts: Parts) -> Format | None:
        """Infers a layer's bits and group size from its tensors' shapes, as mlx-lm does."""
        if not has_part(parts, "scales"):
            return None
        groups = parts("scales").shape[1]
        return Affine.of(parts("weight").shape[1] * 32 // layer.columns, layer.columns // groups, self.dtype)

    def _quantization(self, formats: Mapping[str, Format], outline: Skeleton) -> dict[str, Any]:
        """Returns MLX's `quantization` config: the most common scheme, then each module that has another."""
        modules = mlx_modules(self.renamed)
        usual = mode(formats.values())
        stated: dict[str, Any] = {"group_size": usual.group_size, "bits": usual.bits, "mode": "affine"}
        for name, format in formats.items():
            if format != usual:
                source = outline.stored[f"{name}.weight"].removesuffix(".weight")
                path, _ = modules.get(source, (source, None))
                stated[path] = {"group_size": format.group_size, "bits": format.bits}
        return stated
