version: 1
description: awq, then gradient descent on each block and on the whole model. Calibrates on text, several times as long.
scheme:
  type: int4
transforms: [awq]
rounding: compensated
yaqa: true
guide_windows: 1024
tuning_steps: 56
distillation_steps: 96
own_text: 2
