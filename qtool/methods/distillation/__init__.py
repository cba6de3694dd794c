"""Distillation: gradient descent on a whole rounded model, towards the float model's predictions."""
