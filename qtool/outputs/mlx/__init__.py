"""Writes and reads MLX models for mlx-lm on a Mac: affine integer weights, tensor names and the config."""
