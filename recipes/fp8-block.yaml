version: 2
description: fp8 with a scale for each 128x128 block. Needs no data.
scheme:
  type: fp8
  granularity: block
