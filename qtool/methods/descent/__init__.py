"""Gradient descent on weights that are already rounded."""
