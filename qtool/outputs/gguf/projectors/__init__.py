"""Writes `mmproj-*.gguf`, the file that holds a vision-language model's vision tower for llama.cpp."""
