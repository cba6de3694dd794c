"""The type of each tensor, as `llama-quantize` mixes them, so that the two tools' files are of one size."""

from qtool.numeric.blocks import SUPERBLOCK


def tensor_type(main: str, name: str, columns: int, blocks: int, *, is_output: bool, calibrated: bool) -> str:
    """`name` is llama.cpp's. A tied embedding is the output too."""
    if is_output:
        return "Q6_K" if main != "Q8_0" and columns % SUPERBLOCK == 0 else "Q8_0"
    if not name.startswith("blk."):
        return main
    _, number, role, _ = name.split(".")
    block, first = int(number), blocks // 8
    favoured = block < first or block >= 7 * blocks // 8 or (block - first) % 3 == 2
    if main == "Q4_K" and role in ("attn_v", "ffn_down") and favoured:
        return "Q6_K"
    return "Q4_1" if main == "Q4_0" and calibrated and role == "ffn_down" and block < first else main
