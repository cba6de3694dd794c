version: 1
description: awq on more text, then gradient descent on the whole model, and on blocks below 4 bits. Calibrates on text, several times as long.
scheme:
  type: int4
transforms: [awq]
rounding: compensated
yaqa: true
guide_windows: 1024
tuning_steps: 56
distillation_steps: 96
own_text: 2
