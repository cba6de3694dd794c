"""Measures how far a quantized model is from its float source."""
