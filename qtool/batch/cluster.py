"""Connects to a Ray cluster, checks that it can run a batch, and divides its cores into slots for jobs."""

import logging
import os
import socket
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, chdir, contextmanager, suppress
from ipaddress import ip_address
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock
from urllib.parse import urlsplit

import psutil

from qtool.common.errors import InputError, MachineError, first_line
from qtool.storage.disk import nearest_existing
from qtool.version import VERSION

_LOOPBACK_ONLY = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
"""Environment variables, read as Ray is imported, that stop its telemetry and bind it to loopback on any OS."""
_CONNECT_SECONDS = 10
_NODE_TIMEOUT_SECONDS = 120


class Slot(NamedTuple):
    node: str
    """Ray's id of the node."""
    cores: int
    resources: Mapping[str, float]
    """The whole node's Ray resources, such as memory and GPUs."""

    def offers(self, memory: int, gpus: int) -> bool:
        return self.resources.get("memory", 0) >= memory and self.resources.get("GPU", 0) >= gpus


@contextmanager
def private_ray() -> Iterator[None]:
    """Makes a Ray cluster that is started in this context listen on loopback only and contact no outside host."""
    os.environ.update(_LOOPBACK_ONLY)
    # With no dashboard that server only gathers statistics, and even with those off it queries cloud metadata hosts.
    with mock.patch("ray._private.node.Node.start_api_server"):
        yield


@contextmanager
def connected(address: str) -> Iterator[list[dict[str, Any]]]:
    """Joins or starts a Ray cluster for the duration of the context, and yields its live nodes that have CPU cores."""
    quietly: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    empty_folder = tempfile.TemporaryDirectory(prefix="qtool-")
    try:
        with ExitStack() as stack:
            if address.lower() == "local":
                stack.enter_context(private_ray())
                address = "local"
                quietly["include_dashboard"] = False
            elif address != "auto":
                _probe_address(address)
            import ray

            # Ray's workers import from the directory in which it was joined.
            with chdir(empty_folder.name):
                ray.init(address, **quietly)
    except ImportError as error:
        raise InputError("--ray needs Ray. In qtool's folder, run `pip install '.[ray]'`.") from error
    except (OSError, RuntimeError, ValueError) as error:
        raise MachineError(f"Cannot join Ray at {address} ({first_line(error)}). Try `ray status`.") from error
    try:
        if not (nodes := [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU", 0) >= 1]):
            raise MachineError(f"The cluster at {address} has no node with a CPU core. Start a worker node.")
        yield nodes
    finally:
        ray.shutdown()
        empty_folder.cleanup()


def _probe_address(address: str) -> None:
    """Fails fast if nothing listens at a Ray address, where Ray itself would wait for many minutes."""
    place = urlsplit(address if "://" in address else f"//{address}")
    if not (place.hostname and place.port):
        raise InputError(f"--ray takes HOST:PORT, auto or local, not '{address}'.")
    with socket.create_connection((place.hostname, place.port), _CONNECT_SECONDS) as connection:
        reached = connection.getpeername()[0]
    # Ray swaps a loopback address for the machine's own, where a cluster that is bound to loopback does not listen.
    with suppress(psutil.AccessDenied):
        listening = (each.laddr for each in psutil.net_connections("tcp") if each.status == psutil.CONN_LISTEN)
        bound = {end.ip.removeprefix("::ffff:") for end in listening if end and end.port == place.port}
        if ip_address(reached).is_loopback and bound == {reached}:
            os.environ.update(_LOOPBACK_ONLY)


def cluster_slots(nodes: Sequence[Mapping[str, Any]], at_once: int | None) -> list[Slot]:
    """Returns one slot for each node and, up to `at_once`, more on the nodes with most cores. The largest is first."""
    cores = [int(node["Resources"]["CPU"]) for node in nodes]
    counts = [1] * len(nodes)
    for _ in range(len(nodes), min(at_once or 0, sum(cores))):
        roomiest = max(range(len(nodes)), key=lambda index: cores[index] / (counts[index] + 1))
        counts[roomiest] += 1
    slots = [
        Slot(node["NodeID"], total // count, node["Resources"])
        for node, total, count in zip(nodes, cores, counts, strict=True)
        for _ in range(count)
    ]
    return sorted(slots, key=lambda slot: -slot.cores)


def check_nodes(nodes: list[dict[str, Any]], outputs: Iterable[Path]) -> None:
    """Raises unless every node has this version of qtool and shares the file system of every output folder."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    with ExitStack() as stack:
        places = {nearest_existing(output.parent) for output in outputs}
        marks = [
            Path(stack.enter_context(tempfile.NamedTemporaryFile(prefix=".qtool-probe-", dir=place)).name)
            for place in places
            if place.is_dir() and os.access(place, os.W_OK)  # any other fails its own job
        ]
        look = ray.remote(num_cpus=0)(_probe_node)
        pinned = (NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes)
        answers = [look.options(scheduling_strategy=strategy).remote(marks) for strategy in pinned]
        for node, answer in zip(nodes, answers, strict=True):
            name = f"The node at {node['NodeManagerAddress']}"
            try:
                version, unseen = ray.get(answer, timeout=_NODE_TIMEOUT_SECONDS)
            except ray.exceptions.RayError as error:
                cause = str(error).strip().rpartition("\n")[2][:200]
                raise MachineError(f"{name} cannot run qtool ({cause}). Install it on every node.") from error
            if version != VERSION:
                raise MachineError(f"{name} has qtool {version}, not {VERSION}. Install one version on every node.")
            if unseen:
                raise MachineError(f"{name} does not see {unseen[0]}. Put the outputs on a shared file system.")


def _probe_node(marks: list[Path]) -> tuple[str, list[Path]]:
    # Listing the folder makes a network file system look again.
    return VERSION, [mark.parent for mark in marks if mark not in mark.parent.glob(".qtool-probe-*")]
