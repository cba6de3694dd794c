version: 2
description: fp8 on QPyTorch's grid, which runs to 480, in qtool's own layout. Needs no data.
scheme:
  type: fp8-480
