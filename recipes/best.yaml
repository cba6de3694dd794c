version: 1
description: awq with YAQA rounding, then gradient descent on each block. Calibrates on text, about three times as long.
scheme:
  type: int4
transforms: [awq]
rounding: compensated
yaqa: true
tuning_steps: 56
