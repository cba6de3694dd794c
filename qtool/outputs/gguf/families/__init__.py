"""How each family of models differs from a plain transformer, in llama.cpp's terms."""
