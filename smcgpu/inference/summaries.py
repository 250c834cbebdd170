"""Summaries of a weighted population, whose particles may each hold a distribution."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from smcgpu.compiler.batching import Batch
from smcgpu.compiler.beliefs.knowledge import Summary
from smcgpu.kernels.numerics import as_real
from smcgpu.kernels.weights import Weights


def summarise(
    weights: Weights, tree: Any, levels: tuple[float, ...]
) -> tuple[Any, Any, dict[float, Any]]:
    """The mean, the variance and each level's quantile, for a pytree of `Summary`s."""
    summaries, structure = jax.tree.flatten(tree, is_leaf=lambda node: isinstance(node, Summary))
    statistics = [_statistics(weights, summary, levels) for summary in summaries]
    mean, var, *bands = (
        jax.tree.unflatten(structure, [each[i] for each in statistics])
        for i in range(2 + len(levels))
    )
    return mean, var, dict(zip(levels, bands, strict=True))


def _statistics(weights: Weights, summary: Summary, levels: tuple[float, ...]) -> list[Any]:
    dtype = jax.tree.leaves(summary.mean)[0].dtype
    if jax.dtypes.issubdtype(dtype, jax.dtypes.extended) or dtype.kind == "c":
        return [None] * (2 + len(levels))  # keys and complex numbers have no such summaries
    mean, variance = _moments(weights, summary.mean)
    if summary.variance is not None:
        variance += _moments(weights, summary.variance)[0]
    draw: Any = summary.draw
    if not levels:
        return [mean, variance]
    if not isinstance(draw, Batch):
        return [mean, variance, *[as_real(draw)] * len(levels)]
    by_part = [weights.quantiles(part, levels) for part in draw.parts]
    return [mean, variance, *draw.join(by_part)]


def _moments(weights: Weights, values: Batch | Array) -> tuple[Array, Array]:
    if not isinstance(values, Batch):
        return as_real(values), jnp.zeros_like(as_real(values))
    means, variances = zip(*map(weights.moments, values.parts), strict=True)
    return values.join(means), values.join(variances)
