"""The second file of a vision-language model, `mmproj-*.gguf`, with which llama.cpp sees images."""
