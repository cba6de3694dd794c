"""Number formats as values, bit packing, and the kernels behind them."""
