version: 2
description: One pass of the float model, then GPTQ on low-rank Hessians. The quickest that calibrates. Takes --stats and --imatrix.
scheme:
  type: int4
rounding: low-rank
