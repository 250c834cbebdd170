"""Stochastic volatility solved on a grid, as a reference."""

import jax
import numpy as np
from scipy import stats

import smcgpu
from smcgpu.models import volatility


def returns(rows: int) -> np.ndarray:
    made = smcgpu.simulate(jax.random.key(1), volatility.model, volatility.PARAMS, steps=rows)
    return np.asarray(made.sites["y"][0])


def forward(
    y: np.ndarray, mu: float, rho: float, sigma: float, points: int = 1000
) -> tuple[float, np.ndarray]:
    """The log likelihood and the smoothed means, by the forward-backward algorithm."""
    mu, rho, sigma = float(mu), float(rho), float(sigma)
    spread = sigma / (1 - rho**2) ** 0.5
    x, width = np.linspace(mu - 6 * spread, mu + 6 * spread, points, retstep=True)
    moves = stats.norm.pdf(x, mu + rho * (x[:, None] - mu), sigma) * width
    readings = stats.norm.pdf(y[:, None], 0, np.exp(x / 2))
    ahead, behind = [stats.norm.pdf(x, mu, spread)], [np.ones_like(x)]
    for first, last in zip(readings, readings[::-1], strict=True):
        ahead.append(ahead[-1] @ moves * first / ahead[-1].sum())
        behind.append(moves @ (behind[-1] * last) / behind[-1].sum())
    joint = np.array(ahead[1:]) * np.array(behind[-2::-1])
    return float(np.log(np.sum(ahead[1:], 1)).sum()), joint @ x / joint.sum(1)
