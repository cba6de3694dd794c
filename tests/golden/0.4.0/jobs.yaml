version: 1
defaults:
  output: out/{source}-{fit}
  format: gguf
  context: 16k
matrix:
  source: [owner/first]
  fit: [8GB, 12GiB]
jobs:
  - {source: owner/first, gguf-type: "IQ2_XXS,IQ3_M", output: out/set, name: My-Model}
  - {source: owner/first, template: float.gguf, calib: chats.jsonl, calib-column: "a,b", output: out/template}
