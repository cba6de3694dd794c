"""GGUF for any architecture, after a float file that llama.cpp's converter or a publisher made."""
