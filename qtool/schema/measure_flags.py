"""Names the flags of `quantize` that `measure` takes too. The command line reads this before any library loads."""

MEASURE_FLAGS = (
    "device", "processes", "calib", "calib_column", "text_column", "samples", "seq_len", "seed", "recipe",
    "revision", "adapter", "template", "trust_remote_code",
)  # fmt: skip
