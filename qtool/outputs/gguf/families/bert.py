"""BERT, as an embedder."""

from gguf import PoolingType

from qtool.model.pooling import Pooling
from qtool.outputs.gguf.families.family import Family, Settings

_POOLINGS = {"mean": PoolingType.MEAN, "cls": PoolingType.CLS, "lasttoken": PoolingType.LAST}


class Bert(Family):
    name = "bert"
    continues_text = False
    unused_modules = ("pooler",)
    biased_roles = (
        *("attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_down"),
        *("token_embd_norm", "attn_output_norm", "layer_output_norm"),
    )

    def faults(self) -> dict[str, object]:
        config, pooling = self.config, Pooling(self.folder)
        return {
            f"the activation {config.hidden_act}": config.hidden_act not in ("gelu", "gelu_new", "gelu_pytorch_tanh"),
            "causal attention": config.is_decoder,
            f"{' and '.join(pooling.modes)} pooling": "+".join(pooling.modes) not in _POOLINGS,
            "a dense layer after its pooling": pooling.dense_layers,
        }

    def settings(self) -> Settings:
        config = self.config
        return {
            "context_length": config.max_position_embeddings,
            "embedding_length": config.hidden_size,
            "feed_forward_length": config.intermediate_size,
            "block_count": config.num_hidden_layers,
            "attention.head_count": config.num_attention_heads,
            "attention.layer_norm_epsilon": float(config.layer_norm_eps),
            "attention.causal": False,
            "pooling_type": int(_POOLINGS[Pooling(self.folder).modes[0]]),
        }
