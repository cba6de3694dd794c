"""MLX, for mlx-lm on a Mac: its affine integers, its names and its config."""
