"""Solves a multiple-choice knapsack: one option from each menu, for the least total loss within a number of bytes."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple


class Option(NamedTuple):
    nbytes: int
    loss: float


def least_loss(menus: Sequence[Sequence[Option]], spare: int) -> list[int]:
    """Returns the index of each menu's pick, given `spare` bytes beyond the smallest options."""
    # Greedy: each step saves the most loss for each byte. The result is best for its size at every step that fits, so
    # it can fall short of the optimum only by how it spends the last few bytes.
    picks = [min(range(len(menu)), key=menu.__getitem__) for menu in menus]

    def best_step(index: int) -> list[tuple[float, int, int]]:
        """Returns a menu's best upgrade that fits, as a list of one heap entry or none."""
        now = menus[index][picks[index]]
        steps = (
            (-(now.loss - option.loss) / max(option.nbytes - now.nbytes, 0.5), index, pick)
            for pick, option in enumerate(menus[index])
            if option.loss < now.loss and option.nbytes - now.nbytes <= spare
        )
        return sorted(steps)[:1]

    heap = sorted(step for index in range(len(menus)) for step in best_step(index))
    while heap:
        _, index, pick = heapq.heappop(heap)
        if (added := menus[index][pick].nbytes - menus[index][picks[index]].nbytes) <= spare:
            spare -= added
            picks[index] = pick
        for step in best_step(index):
            heapq.heappush(heap, step)
    return picks
