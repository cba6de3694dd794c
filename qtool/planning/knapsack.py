"""One option from each menu, for the least total loss within a number of bytes."""

from collections.abc import Sequence
from typing import NamedTuple


class Option(NamedTuple):
    nbytes: int
    loss: float


def least_loss(menus: Sequence[Sequence[Option]], spare: int) -> list[int]:
    """Each menu's pick, given `spare` bytes beyond the smallest options.

    Greedy: again and again, the step that saves the most loss for each byte. Being best for its size at every step
    that fits, it can fall short of the optimum only by how it spends the last few bytes.
    """
    picks = [min(range(len(menu)), key=menu.__getitem__) for menu in menus]
    while True:
        steps = (
            ((now.loss - option.loss) / max(option.nbytes - now.nbytes, 0.5), index, pick)
            for index, (menu, now) in enumerate((menu, menu[pick]) for menu, pick in zip(menus, picks, strict=True))
            for pick, option in enumerate(menu)
            if option.loss < now.loss and option.nbytes - now.nbytes <= spare
        )
        if (best := max(steps, default=None)) is None:
            return picks
        _, index, pick = best
        spare -= menus[index][pick].nbytes - menus[index][picks[index]].nbytes
        picks[index] = pick
