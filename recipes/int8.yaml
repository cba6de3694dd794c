version: 2
description: 8-bit integers in groups, close to lossless. Needs no data.
scheme:
  type: int8
  symmetric: true  # vLLM's GPU kernel takes 8 bits only when symmetric
