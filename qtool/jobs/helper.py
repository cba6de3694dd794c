"""A further process of a job, as a program. It reads its orders from standard input, and writes no weights."""

import os
import pickle
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import BinaryIO

from qtool.common.devices import repeatable, using_threads
from qtool.common.errors import InputError, QtoolError, is_out_of_memory, machine_faults
from qtool.common.libraries import quieten_libraries
from qtool.common.lifeline import end_with_the_parent
from qtool.common.team import Team, TeamBroken
from qtool.jobs.block_loop import BlockLoop, Work
from qtool.jobs.journal import restore_streams, save_streams
from qtool.jobs.processes import Orders
from qtool.methods.log import Log
from qtool.methods.stage import BlockState
from qtool.model.adapted import open_model
from qtool.model.stream import Stream
from qtool.model.streamable import streamable
from qtool.numeric.format import Quantized
from qtool.planning.float_model import FloatModel


@dataclass(frozen=True)
class _StreamKeeper:
    team: Team

    def log(self, model: int) -> Log:
        return Log()

    def write_layer(self, model: int, name: str, quantized: Quantized) -> None:
        pass

    def write_block(self, model: int, state: BlockState) -> None:
        pass

    def record(self, blocks: int, streams: Mapping[str, Stream]) -> None:
        save_streams(None, streams, self.team)

    def restore(self, streams: Mapping[str, Stream]) -> None:
        restore_streams(None, streams, self.team)


def _work(orders: Orders, replies: BinaryIO) -> None:
    options, execution = orders.options, orders.stores.execution
    trusted = options.trust_remote_code
    source = open_model(orders.source, orders.revision, adapter=orders.adapter, trusted=trusted)
    if source.identity != orders.identity:
        raise InputError(f"{orders.source} changed during the run. Run again once it is at rest.")
    model = FloatModel.of(source, options.resolved_recipe(), trusted=trusted, compare_ties=True)
    skeleton = streamable(model.outline.skeleton, model.weights, orders.probe, execution.device)
    pickle.dump(None, replies)
    team = Team.joined(orders.meeting_place, orders.rank, orders.devices)
    work: Work = team.from_first(None)
    running = skeleton.runnable(execution.device, execution.calibration_dtype)
    BlockLoop(running, model.weights, work, team, _StreamKeeper(team), orders.stores.new).run()


def main() -> None:
    """It replies None once it is ready, and with any error that the first process should raise."""
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb", buffering=0)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # libraries print
    quieten_libraries()
    orders: Orders = pickle.load(sys.stdin.buffer)
    end_with_the_parent()
    try:
        with using_threads(orders.threads), repeatable(orders.stores.execution.device), suppress(TeamBroken):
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
