version: 2
description: int4 rounded with GPTQ's error compensation, and no scaling. Calibrates on text.
scheme:
  type: int4
rounding: compensated
