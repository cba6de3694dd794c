"""Gradient descent on a whole model that is already rounded, towards the float model's predictions."""
