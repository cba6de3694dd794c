"""A base model with an adapter merged into it."""
