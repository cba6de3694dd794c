"""Which calibration tokens are kept from a fit, to judge it on."""

_ONE_BATCH_IN = 8


def first_held_out_row(batch: int, batches: int, rows: int) -> int:
    """One micro-batch in eight is held out. Where there are fewer than four, the last quarter of each is."""
    if batches < _ONE_BATCH_IN // 2:
        return rows - rows // 4
    return 0 if batch % _ONE_BATCH_IN == _ONE_BATCH_IN // 2 - 1 else rows
