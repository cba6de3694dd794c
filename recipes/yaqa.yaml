version: 2
description: The default. int4 by GPTQ and YAQA, guided by the model's gradients. Keeps LoRAs working. Calibrates on text.
scheme:
  type: int4
rounding: compensated
guide_windows: 8
