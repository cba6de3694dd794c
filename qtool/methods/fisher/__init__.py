"""Which errors move the model's predictions, from the gradients of the whole model."""
