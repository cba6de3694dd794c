version: 2
description: nf4 with its scales in 8 bits too. Needs no data.
scheme:
  type: nf4
  double_quant: true
