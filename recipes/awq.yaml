version: 1
description: int4 after activation-aware scaling and clipping. Calibrates on text.
scheme:
  type: int4
transforms: [awq]
rounding: nearest
max_kl: 1.5
