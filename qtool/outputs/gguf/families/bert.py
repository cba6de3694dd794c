"""Describes BERT, as an embedding model, for GGUF."""

from qtool.outputs.gguf.families.family import Family, Settings


class Bert(Family):
    name = "bert"
    continues_text = False
    unused_modules = ("pooler",)
    biased_roles = (
        *("attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_down"),
        *("token_embd_norm", "attn_output_norm", "layer_output_norm"),
    )
    own_settings = ("layer_norm_eps", "type_vocab_size", "is_decoder")

    def faults(self) -> dict[str, object]:
        config = self.config
        return {
            f"the activation {config.hidden_act}": config.hidden_act not in ("gelu", "gelu_new", "gelu_pytorch_tanh"),
            "causal attention": config.is_decoder,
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
        }
