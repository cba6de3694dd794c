"""Loads calibration and evaluation data (text, images or audio) and prepares it for a model."""
