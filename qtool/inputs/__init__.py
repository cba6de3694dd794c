"""What a model is run on, to calibrate and to evaluate: text, images or audio."""
