"""Handles files: opens sources, reads tensors lazily, writes shards, and publishes outputs atomically."""
