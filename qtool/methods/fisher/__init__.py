"""Uses the whole model's gradients to find which rounding errors move its predictions."""
