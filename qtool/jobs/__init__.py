"""The top-level operations, such as quantizing, verifying, loading and generating."""
