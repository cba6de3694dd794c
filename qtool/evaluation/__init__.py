"""Every measure of how far a quantized model is from its float source."""
