"""Hessians of the form D + U Uᵀ, with D diagonal. Collecting and factorizing one takes time linear in its width."""

import torch
from torch import Tensor

from qtool.methods.cholesky import PANEL, solve_lower, spans
from qtool.numeric.format import SMALLEST_NORMAL

MAX_RANK = 128  # a higher rank gains nothing on text that differs from the calibration data


class LowRankGram:
    """Approximates XᵀX by U Uᵀ in one pass, by streaming PCA: each batch is one step of subspace iteration."""

    def __init__(self, width: int, rank: int, device: torch.device) -> None:
        self._factor = torch.zeros(width, min(rank, width), device=device)
        self._basis = torch.randn(self._factor.shape, generator=torch.Generator().manual_seed(0)).to(device)
        self.diagonal = torch.zeros(width, device=device)
        self.rows = 0

    def add(self, rows: Tensor) -> None:
        self.diagonal += rows.square().sum(0, dtype=torch.float32)
        earlier = self._factor
        for _ in range((1 if self.rows else 2) if earlier.shape[1] else 0):  # the first basis is random
            basis = self._basis.to(rows.dtype)
            sketch = (rows.T @ (rows @ basis)).float() + earlier @ (earlier.T @ basis.float())
            # A Nyström approximation never exceeds the true matrix, so D is never negative.
            self._factor = sketch @ _inverse_root(basis.float().T @ sketch)
            self._basis = torch.linalg.qr(sketch).Q
        self.rows += len(rows)

    def total(self) -> Tensor:
        return self._factor


def whitened(rows: Tensor, diagonal: Tensor, low_rank: Tensor, damping: float) -> Tensor:
    """Returns `rows` times L⁻ᵀ, where L D Lᵀ is the damped Hessian with the columns in GPTQ's act-order."""
    order = diagonal.argsort(stable=True)
    rest = (diagonal - low_rank.square().sum(1)).clamp(min=0) + damping * (diagonal + 0.1 * diagonal.mean())
    covariance = torch.eye(low_rank.shape[1], device=rows.device)
    state = rows.new_zeros(len(rows), low_rank.shape[1])
    result = torch.empty_like(rows)
    for span in spans(len(order), PANEL):
        columns = order[span]
        panel = low_rank[columns]
        lower = torch.linalg.cholesky(panel @ covariance @ panel.T + rest[columns].clamp(min=SMALLEST_NORMAL).diag())
        gains = solve_lower(lower, panel @ covariance)
        innovations = solve_lower(lower, rows[:, columns].T - panel @ state.T).T
        result[:, columns] = innovations * lower.diagonal()
        state += innovations @ gains
        covariance -= gains.T @ gains
    return result


def _inverse_root(matrix: Tensor) -> Tensor:
    """Returns R such that R Rᵀ is the pseudo-inverse of a small symmetric matrix. Eigenvalues near zero are noise."""
    values, vectors = torch.linalg.eigh(((matrix + matrix.T) / 2).nan_to_num(0, 0, 0).cpu().double())
    return (vectors * values.rsqrt().where(values > 1e-7 * values[-1], 0)).to(matrix)
