"""The worker program for ranks above 0. It reads its orders from standard input, and writes no weights."""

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
        raise InputError(f"{orders.source} changed during the run. Run again when nothing is writing to it.")
    model = FloatModel.of(source, options.resolved_recipe(), trusted=trusted, compare_ties=True)
    assert orders.work.data and isinstance(model.outline, Skeleton)
    skeleton = streamable(model.outline, model.weights, orders.work.data.probe, execution.device)
    pickle.dump(None, replies)
    sink = BlockSink(ProcessGroup.joined(orders.meeting_place, orders.rank, orders.devices))
    running = skeleton.runnable(execution.device, execution.calibration_dtype)
    BlockLoop(running, model.checkpoint, orders.work, sink, orders.stores).run()


def main() -> None:
    """Runs a worker. It sends None on standard output once it is ready, and any error that rank 0 should raise."""
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb", buffering=0)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # libraries print
    set_up_libraries()
    orders: Orders = pickle.load(sys.stdin.buffer)
    end_with_the_parent()
    device = orders.stores.execution.device
    try:
        with machine_faults(), using_threads(orders.threads), repeatable(device), suppress(ProcessGroupBroken):
            _work(orders, replies)
    except QtoolError as error:
        pickle.dump(MemoryError() if is_out_of_memory(error) else error, replies)


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        main()
