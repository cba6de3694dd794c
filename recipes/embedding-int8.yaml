version: 2
description: Embedding tables in 8 bits by row; other layers stay float. Needs no data.
layers: [embedding]
scheme:
  type: row-int8
