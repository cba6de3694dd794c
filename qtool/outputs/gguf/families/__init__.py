"""Describes how each model family differs from a plain transformer when it is written for llama.cpp."""
