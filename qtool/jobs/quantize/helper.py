"""A further process of a job, as a program. It reads its orders from standard input, and writes no weights."""

import os
import pickle
import sys
from contextlib import suppress
from typing import BinaryIO

from qtool.common.devices import repeatable, using_threads
from qtool.common.errors import InputError, QtoolError, is_out_of_memory, machine_faults
from qtool.common.libraries import set_up_libraries
from qtool.common.lifeline import end_with_the_parent
from qtool.common.process_group import ProcessGroup, ProcessGroupBroken
from qtool.jobs.quantize.block_loop import BlockLoop, BlockSink
from qtool.jobs.quantize.processes import Orders
from qtool.model.adapters.adapted import open_model
from qtool.model.streaming.streamable import streamable
from qtool.model.structure.skeleton import Skeleton
from qtool.planning.float_model import FloatModel


def _work(orders: Orders, replies: BinaryIO) -> None:
    options = orders.options
    execution = orders.stores.execution
    trusted = options.trust_remote_code
    source = open_model(orders.source, orders.revision, adapter=orders.adapter, trusted=trusted)
    if source.identity != orders.identity:
        raise InputError(f"{orders.source} changed during the run. Run again once it is at rest.")
    model = FloatModel.of(source, options.resolved_recipe(), trusted=trusted, compare_ties=True)
    assert orders.work.data and isinstance(model.outline, Skeleton)
    skeleton = streamable(model.outline, model.weights, orders.work.data.probe, execution.device)
    pickle.dump(None, replies)
    sink = BlockSink(ProcessGroup.joined(orders.meeting_place, orders.rank, orders.devices))
    running = skeleton.runnable(execution.device, execution.calibration_dtype)
    BlockLoop(running, model.checkpoint, orders.work, sink, orders.stores).run()


def main() -> None:
    """It replies None once it is ready, and with any error that the first process should raise."""
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb", buffering=0)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # libraries print
    set_up_libraries()
    orders: Orders = pickle.load(sys.stdin.buffer)
    end_with_the_parent()
    try:
        with using_threads(orders.threads), repeatable(orders.stores.execution.device), suppress(ProcessGroupBroken):
            _work(orders, replies)
    except Exception as error:
        pickle.dump(MemoryError() if is_out_of_memory(error) else _as_qtools_own(error), replies)


def _as_qtools_own(error: Exception) -> QtoolError:
    try:
        with machine_faults():
            raise error
    except QtoolError as known:
        return known


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        main()
