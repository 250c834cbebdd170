"""Linear algebra for the small matrices inside one particle.

A library call for each tiny matrix costs far more than its arithmetic, and cannot fuse. Up to
`SMALL` rows these are unrolled into elementwise code; beyond that they are the library's.
"""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

SMALL = 8


def matvec(matrix: Array, vector: Array) -> Array:
    return jnp.einsum("...ij,...j->...i", matrix, vector, precision=lax.Precision.HIGHEST)


def diagonal(matrix: Array) -> Array:
    size = matrix.shape[-1]
    return matrix.reshape(*matrix.shape[:-2], size * size)[..., :: size + 1]


def gram(factor: Array) -> Array:
    return jnp.matmul(factor, factor.mT, precision=lax.Precision.HIGHEST)


def solve_lower(lower: Array, vector: Array) -> Array:
    """x such that `lower @ x == vector`."""
    size = lower.shape[-1]
    if size > SMALL:
        solve = functools.partial(solve_triangular, lower=True)
        return jnp.vectorize(solve, signature="(n,n),(n)->(n)")(lower, vector)
    solved: list[Array] = []
    for i in range(size):
        known = sum(lower[..., i, j] * x for j, x in enumerate(solved))
        solved.append((vector[..., i] - known) / lower[..., i, i])
    return jnp.stack(solved, axis=-1)


def cholesky(covariance: Array) -> Array:
    """A lower factor of a positive semidefinite matrix. It has NaN if the matrix is indefinite."""
    if covariance.shape[-1] <= SMALL:
        return _eliminated(covariance)
    definite = jnp.isfinite(jnp.linalg.cholesky(lax.stop_gradient(covariance))).all()
    return lax.cond(definite, jnp.linalg.cholesky, _eliminated, covariance)


def _eliminated(covariance: Array) -> Array:
    """Cholesky's algorithm, with a column of zeros wherever a pivot has fallen to rounding."""
    size = covariance.shape[-1]
    index = np.arange(size)
    scales = abs(diagonal(covariance))
    rounding = (2 + size) * np.finfo(covariance.dtype).eps * scales

    def eliminate(rest: Array, j: Any) -> tuple[Array, Array]:
        column, pivot = rest[..., j], rest[..., j, j]
        spent = pivot <= rounding[..., j]
        unexplained = (index > j) & (column**2 > 100 * rounding[..., j, None] * scales)
        indefinite = (pivot < -100 * rounding[..., j]) | (spent & unexplained.any(-1))
        inverse = jnp.where(spent, 0.0, lax.rsqrt(jnp.where(spent, 1.0, pivot)))
        column = (
            jnp.where(index >= j, column, 0.0) * jnp.where(indefinite, jnp.nan, inverse)[..., None]
        )
        return rest - column[..., :, None] * column[..., None, :], column

    if size > SMALL:
        return jnp.moveaxis(lax.scan(eliminate, covariance, index)[1], 0, -1)
    columns = []
    for j in range(size):
        covariance, column = eliminate(covariance, j)
        columns.append(column)
    return jnp.stack(columns, axis=-1)


def take_static(values: Array, index: np.ndarray) -> Array:
    """`values[..., index]` for an index known while tracing, without a gather where it can be."""
    flat, shape = index.ravel(), (*values.shape[:-1], *index.shape)
    if np.array_equal(flat, np.arange(flat[0], flat[0] + flat.size)):
        return values[..., flat[0] : flat[0] + flat.size].reshape(shape)
    if (flat == flat[0]).all():
        return jnp.broadcast_to(values[..., flat[0], *[None] * index.ndim], shape)
    if flat.size <= 2 * SMALL:
        return jnp.stack([values[..., i] for i in flat.tolist()], axis=-1).reshape(shape)
    return values.at[..., index].get(mode="promise_in_bounds")
