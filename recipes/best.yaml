version: 1
description: awq with two-sided rounding, and each block then tuned. Calibrates on text, about three times as long.
scheme:
  type: int4
transforms: [awq]
rounding: compensated
two_sided: true
tuning_steps: 56
max_kl: 1.5
