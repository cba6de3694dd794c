"""What a family's description says. The defaults are those of a plain decoder."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

from torch import Tensor

from qtool.common.errors import InputError
from qtool.model.structure.decoder_settings import activation_of, full_attention_period, sliding_window
from qtool.model.structure.probing import DECODER_SETTINGS
from qtool.outputs.gguf.rotary import rotary_fault, rotary_settings
from qtool.outputs.gguf.tensor_mapping import TensorMapping, transposed_order

Settings = dict[str, int | float | bool | str | list[int] | list[bool] | list[str]]
"""By the key that follows the architecture's name."""

QKV = ("attn_q", "attn_k", "attn_v")
DRAFT_ROLES = {
    part: f"nextn.{part.replace('.', '_')}.weight"
    for part in ("eh_proj", "enorm", "hnorm", "embed_tokens", "shared_head.norm", "shared_head.head")
}


@dataclass(frozen=True)
class Family:
    config: Any
    """Of the text model."""

    name: ClassVar[str]
    """llama.cpp's, for the architecture."""
    activation: ClassVar[str] = "silu"
    rotary_kinds: ClassVar[tuple[str, ...]] = ("default", "linear", "yarn")
    biased_roles: ClassVar[tuple[str, ...]] = ()
    """Those whose biases llama.cpp uses."""
    pairs_rows: ClassVar[bool] = False
    """Whether it rotates neighbouring rows of a head, where transformers rotates one half against the other.

    True where `llama_model_rope_type` gives LLAMA_ROPE_TYPE_NORM.
    """
    has_windows: ClassVar[bool] = False
    """Whether llama.cpp has a sliding window for it."""
    continues_text: ClassVar[bool] = True
    """False for an encoder."""
    unused_modules: ClassVar[tuple[str, ...]] = ()
    """Those that are left out of the file."""
    needed_buffers: ClassVar[tuple[str, ...]] = ()
    """How the keys end of the tensors that llama.cpp needs, and that are no parameters."""
    own_settings: ClassVar[tuple[str, ...]] = ()
    """The config's further keys that this description carries over or checks. Any other must be harmless."""

    @property
    def architecture(self) -> str:
        return self.name

    @property
    def roles(self) -> dict[str, str]:
        """By a tensor's name within a block, less any ".weight", where the gguf package does not know better."""
        return {}

    @property
    def accounted_settings(self) -> tuple[str, ...]:
        """Biases are among them, since each tensor is either placed or refused."""
        mixture = ("num_local_experts", "num_experts", "num_experts_per_tok")
        return (*DECODER_SETTINGS, *mixture, "attention_bias", "mlp_bias", "is_causal", *self.own_settings)

    @property
    def head_width(self) -> int:
        return getattr(self.config, "head_dim", None) or self.config.hidden_size // self.config.num_attention_heads

    @property
    def rotary(self) -> dict[str, Any]:
        return {key: value for key, value in self.config.rope_parameters.items() if value is not None}

    @cached_property
    def experts(self) -> int:
        return getattr(self.config, "num_local_experts", None) or getattr(self.config, "num_experts", None) or 0

    @property
    def used_experts(self) -> int:
        return self.config.num_experts_per_tok

    @property
    def key_value_heads(self) -> int | list[int]:
        return self.config.num_key_value_heads

    def faults(self) -> dict[str, object]:
        """What a model may have that llama.cpp would compute otherwise, each with whether this one has it.

        A key completes "This model has ...".
        """
        activation = activation_of(self.config) or self.activation
        rotary = rotary_fault(self.rotary, self.rotary_kinds)
        return {f"the activation {activation}": activation != self.activation, str(rotary): rotary}

    def refusal(self, fault: str) -> InputError:
        return InputError(f"This model has {fault}, and llama.cpp's {self.architecture} does not. Use --format auto.")

    def settings(self) -> Settings:
        config = self.config
        mixture: Settings = (
            {"expert_count": self.experts, "expert_used_count": self.used_experts} if self.experts else {}
        )
        return {
            "context_length": self.context_length,
            "vocab_size": config.vocab_size,
            "embedding_length": config.hidden_size,
            "feed_forward_length": getattr(config, "intermediate_size", None) or config.moe_intermediate_size,
            "block_count": config.num_hidden_layers,
            "attention.head_count": config.num_attention_heads,
            "attention.head_count_kv": self.key_value_heads,
            "attention.key_length": self.head_width,
            "attention.value_length": self.head_width,
            "attention.layer_norm_rms_epsilon": float(getattr(config, "rms_norm_eps", None) or config.norm_eps),
            **rotary_settings(self.rotary, self.head_width, config.max_position_embeddings),
            **mixture,
        }

    def placed(self, place: TensorMapping) -> TensorMapping:
        """Where a tensor goes in the file. Override it to reorder or change the tensor."""
        if self.pairs_rows and place.role in ("attn_q", "attn_k"):
            return replace(place, row_order=transposed_order(place.shape[0], 2, self.head_width // 2))
        return place

    def draft_key(self, stored_name: str) -> str | None:
        """For a tensor of a layer that predicts further tokens, its key as if that were one more of the model's."""
        return None

    def added_tensors(self, decoder: Any) -> dict[str, Tensor]:
        """What llama.cpp takes as an fp32 tensor, and transformers works out from the config."""
        return {}

    def config_changes(self) -> dict[str, Any]:
        """What makes transformers' code compute as llama.cpp does, so that the grade is that of the file as it runs."""
        return {}

    def opens_in_transformers(self) -> bool:
        """Whether a test shows that transformers' own reader of GGUF gets it right."""
        return False

    def cautions(self) -> list[str]:
        if window := self._lost_window:
            return [
                f"llama.cpp has no sliding window for this model, so the file gives its context as {window} tokens."
            ]
        return []

    @property
    def context_length(self) -> int:
        """The longest text on which llama.cpp computes what transformers does. It is llama.cpp's default context."""
        return self._lost_window or self.config.max_position_embeddings

    @property
    def period(self) -> int:
        """Of the layers with full attention. 0 where they come at uneven intervals."""
        return full_attention_period(self.config) or 0

    @property
    def has_own_head_width(self) -> bool:
        return self.head_width * self.config.num_attention_heads != self.config.hidden_size

    def key_value_heads_by_layer(self) -> list[int]:
        """0 for a layer tells llama.cpp that it is recurrent."""
        attends = (kind in ("attention", "full_attention") for kind in self.config.layer_types)
        return [self.config.num_key_value_heads * has_attention for has_attention in attends]

    @property
    def _lost_window(self) -> int | None:
        return None if self.has_windows else sliding_window(self.config)
