"""What a model is made of, known from its config and its tensors' headers."""
