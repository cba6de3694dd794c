"""The places at which a cluster runs jobs, each with its share of one node's cores."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class Slot(NamedTuple):
    node: str
    """Ray's id of the node."""
    cores: int
    resources: Mapping[str, float]
    """All that the node offers."""

    def offers(self, memory: int, gpus: int) -> bool:
        return self.resources.get("memory", 0) >= memory and self.resources.get("GPU", 0) >= gpus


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
