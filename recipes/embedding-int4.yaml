version: 2
description: Embedding tables in 4 bits by row; other layers stay float. Needs no data.
layers: [embedding]
scheme:
  type: row-int4
