"""Hessians of the form D + U Uᵀ, with D diagonal. Collecting and factorizing one takes time linear in its width."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from qtool.methods.cholesky import solve_lower
from qtool.methods.factor import PANEL, Factor, act_order
from qtool.numeric.format import SMALLEST_NORMAL, Format
from qtool.numeric.products import linear

MAX_RANK = 128  # a higher rank gains nothing on text that differs from the calibration data
_NOISE = 1e-4


class LowRankGram:
    """Approximates XᵀX by U Uᵀ in one pass, by streaming PCA: each batch is one step of subspace iteration."""

    def __init__(self, width: int, rank: int, device: torch.device) -> None:
        self.factor = torch.zeros(width, min(rank, width), device=device)
        self._basis: Tensor | None = None

    def add(self, rows: Tensor, squared_weights: Tensor) -> None:
        """Adds rows [tokens, width], each multiplied by the root of its entry in `squared_weights` [tokens, 1]."""
        if not self.factor.numel():
            return
        earlier = self.factor
        steps = 1
        if self._basis is None:
            self._basis = _random_basis(*earlier.shape, earlier.device)
            steps = 2
        for _ in range(steps):
            basis = self._basis.to(rows.dtype)
            projected = (rows @ basis).float()
            weighted = projected * squared_weights
            known = earlier.T @ basis.float()
            sketch = (rows.T @ weighted.to(rows.dtype)).float().addmm_(earlier, known)
            # A Nyström approximation never exceeds the true matrix, so D is never negative.
            core = (projected.T @ weighted).addmm_(known.T, known)
            self.factor = linear(sketch, _inverse_root(core))
            self._basis = linear(self.factor, _inverse_root(self.factor.T @ self.factor))


@dataclass(frozen=True, kw_only=True)
class LowRankFactor(Factor):
    """The factorization of D + U Uᵀ. Below its diagonal blocks L is U Gᵀ, so GPTQ carries only Uᵀ times its errors."""

    diagonal: Tensor
    """D, as [matrices, columns] in the model's order."""
    low_rank: Tensor
    gains: Tensor
    """G, as [matrices, columns, rank] in act-order, like U."""
    corners: Tensor
    """The diagonal blocks of L, as [matrices, panels, PANEL, PANEL]."""

    has_local_feedback = False

    def solve(self, stack: Tensor) -> Tensor:
        low_rank = self.low_rank.take_along_dim(self.inverse_order[..., None], 1)
        scaled = low_rank / self.diagonal[..., None]
        core = low_rank.double().mT @ scaled.double()
        core.diagonal(0, 1, 2).add_(1)
        along = torch.cholesky_solve((stack @ scaled).double().mT, torch.linalg.cholesky_ex(core).L).mT.float()
        return (stack / self.diagonal[:, None]).baddbmm_(along, scaled.mT, alpha=-1)  # by Woodbury's identity

    def corner(self, panel: slice) -> Tensor:
        width = panel.stop - panel.start
        return self.corners[:, panel.start // PANEL, :width, :width]

    def no_errors(self, rows: int) -> Tensor:
        return self.gains.new_zeros(len(self.gains), self.gains.shape[2], rows)

    def feedback(self, errors: Tensor, panel: slice) -> Tensor:
        return torch.bmm(self.gains[:, panel], errors)

    def add_errors(self, errors: Tensor, panel: slice, new: Tensor) -> None:
        errors.baddbmm_(self.low_rank[:, panel].mT, new)

    def whitened(self, rows: Tensor) -> Tensor:
        """Returns `rows` times L⁻ᵀ of the first matrix, with the columns in the model's order before and after."""
        columns = rows.T[self.order[0]]
        state = self.no_errors(len(rows))[0]
        for panel in self.panels:
            columns[panel] = solve_lower(self.corner(panel)[0], columns[panel] - self.low_rank[0, panel] @ state)
            state += self.gains[0, panel].T @ columns[panel]
        return columns[self.inverse_order[0]].T


def factorize_low_rank(
    diagonal: Tensor, low_rank: Tensor, dampings: Sequence[float], formats: Iterable[Format] = ()
) -> LowRankFactor:
    """Factorizes a stack of D + U Uᵀ, given D as [matrices, columns]. D is positive, and includes the `dampings`."""
    order, whole_groups = act_order(diagonal + low_rank.square().sum(2), formats)
    columns = order.shape[1]
    padding = -columns % PANEL
    low_rank = low_rank.take_along_dim(order[..., None], 1)
    # fp64, because a few columns may dwarf the rest. These matrices are small.
    roots = pad(diagonal.gather(1, order), (0, padding), value=1).double().sqrt().unflatten(1, (-1, PANEL))
    panels = pad(low_rank, (0, 0, 0, padding)).unflatten(1, (-1, PANEL)) / roots[..., None]
    # By Woodbury's identity, the panels before one leave it I + V (I + Σ VᵀV)⁻¹ Vᵀ, where V = U / √D.
    earlier = pad(panels[:, :-1].mT @ panels[:, :-1], (0, 0, 0, 0, 1, 0)).cumsum_(1)
    earlier.diagonal(0, 2, 3).add_(1)
    explained = torch.linalg.cholesky_ex(earlier).L
    left = solve_lower(explained, panels.mT)
    corners = left.mT @ left
    corners.diagonal(0, 2, 3).add_(1)
    corners = torch.linalg.cholesky_ex(corners).L
    gains = solve_lower(corners, solve_lower(explained, left.mT, left=False))
    pivot_roots = corners.diagonal(0, 2, 3) * roots
    return LowRankFactor(
        order=order,
        pivots=pivot_roots.square().flatten(1)[:, :columns].float(),
        dampings=dampings,
        whole_groups=whole_groups,
        diagonal=diagonal,
        low_rank=low_rank,
        gains=(gains / pivot_roots[..., None]).flatten(1, 2)[:, :columns].float(),
        corners=(corners * roots[..., None] / pivot_roots[:, :, None]).float(),
    )


def _inverse_root(gram: Tensor) -> Tensor:
    """Returns the inverse Cholesky factor of a small Gram matrix. Directions as weak as its noise are damped."""
    diagonal = gram.diagonal()
    diagonal += _NOISE * diagonal + _NOISE**2 * diagonal.max() + SMALLEST_NORMAL
    return solve_lower(torch.linalg.cholesky_ex(gram).L, torch.eye(len(gram), device=gram.device))


@lru_cache(maxsize=8)
def _random_basis(width: int, rank: int, device: torch.device) -> Tensor:
    return torch.randn(width, rank, generator=torch.Generator().manual_seed(0), device="cpu").to(device)
