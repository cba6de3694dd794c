version: 2
description: int4 after AWQ's scaling, rounded with GPTQ's error compensation. Calibrates on text.
scheme:
  type: int4
transforms: [awq]
rounding: compensated  # `nearest` is AWQ's scaling and clipping alone
guide_windows: 8
