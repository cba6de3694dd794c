version: 1
description: int4 after AWQ's scaling, rounded with GPTQ's error compensation. Calibrates
  on text.
layers:
- linear
- head
- embedding
scheme:
  type: int4
rules:
- match:
  - model.embed_tokens
  scheme:
    type: q6_k
- match:
  - model.layers.0.self_attn.q_proj
  scheme:
    type: iq3_s
- match:
  - model.layers.0.self_attn.k_proj
  scheme:
    type: iq4_xs
- match:
  - model.layers.0.self_attn.v_proj
  - model.layers.0.mlp.down_proj
  scheme:
    type: iq2_s
- match:
  - model.layers.0.self_attn.o_proj
  scheme:
    type: iq3_xxs
- match:
  - model.layers.0.mlp.gate_proj
  - model.layers.0.mlp.up_proj
  scheme:
    type: iq2_xs
skip: []
transforms:
- awq
rounding: compensated
guide_windows: 8
distillation_steps: 0
own_text: 0.0
general_text: 0.375
