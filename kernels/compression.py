"""Reduce Gaussian values to as many noise terms as they have elements.

Arrays are laid out as in `gaussian`.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from .gaussian import Root, inner, loaded, lone_block_apart, padded, product
from .gradients import first_order_only
from .matrices import SMALL, diagonal, gram
from .staging import stage

# Cholesky's algorithm beats a QR only while XLA compiles its loop into one kernel.
_LARGEST_GRAM = 64 if jax.__version_info__ >= (0, 12) else 0
_MOST_INFLATION = 16


@lone_block_apart
def compress(rows: Array, root: Root) -> Array:
    """Coefficients (size, size, blocks), terms first, with the covariance of `rows @ root`."""
    rows = loaded(rows, root)
    size, terms = rows.shape[:2]
    return _triangular(stage(rows)) if terms > size else padded(rows.swapaxes(0, 1), size)


@jax.custom_jvp
def _triangular(rows: Array) -> Array:
    if len(rows) <= SMALL:
        return _by_gram_schmidt(rows)[0]
    if rows.ndim == 2 and len(rows) <= _LARGEST_GRAM:
        return lax.platform_dependent(rows, cpu=_by_cholesky_if_safe, default=_by_qr)
    return _by_qr(rows)


@_triangular.defjvp
def _triangular_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # Holding the basis still gives the covariance its right first derivative, singular or not.
    rows = first_order_only(primals[0])
    if len(rows) <= SMALL:
        found, units = _by_gram_schmidt(rows)
        return found, inner(units.swapaxes(0, 1)[:, :, None], tangents[0].swapaxes(0, 1)[:, None])
    basis = _compute_basis(rows.T).T.swapaxes(0, 1)
    return product(primals[0], basis).swapaxes(0, 1), product(tangents[0], basis).swapaxes(0, 1)


def _compute_basis(matrix: Array) -> Array:
    """Return Q (..., terms, size) of the QR factorization whose R has no negative diagonal element.

    The library forms Q by `orgqr`, which a GPU calls once for each matrix of a batch. This applies
    the Householder reflections V as I - V T V', where the inverse of T is the strict upper triangle
    of V'V plus diag(1 / tau) (the UT transform). It is well conditioned even if R is singular.
    """
    terms, size = matrix.shape[-2:]
    packed, taus = jnp.linalg.qr(matrix, mode="raw")
    identity = jnp.broadcast_to(jnp.eye(size, terms, dtype=matrix.dtype), packed.shape)
    is_reflection = taus[..., None] != 0
    reflectors = jnp.where(is_reflection, jnp.triu(packed, 1) + identity, 0.0)
    pivots = identity[..., :size] / jnp.where(is_reflection, taus[..., None], 1.0)
    weights = solve_triangular(jnp.triu(gram(reflectors), 1) + pivots, reflectors[..., :size])
    basis = identity.mT - jnp.matmul(reflectors.mT, weights, precision=lax.Precision.HIGHEST)
    return basis * _signs(packed[..., :size])[..., None, :]


def _by_gram_schmidt(rows: Array) -> tuple[Array, Array]:
    """The modified form, and its basis. Each pass splits even a singular covariance exactly."""
    left, terms, units = list(rows), [], []
    for done in range(len(rows)):
        pivot, *left = left
        length = jnp.sqrt(inner(pivot, pivot))
        unit = pivot / jnp.where(length > 0, length, 1.0)
        along = [inner(row, unit) for row in left]
        left = [row - part * unit for row, part in zip(left, along, strict=True)]
        terms.append(jnp.stack([*[jnp.zeros_like(length)] * done, length, *along]))
        units.append(unit)
    return jnp.stack(terms), jnp.stack(units)


def _by_qr(rows: Array) -> Array:
    upper = jnp.linalg.qr(rows.T, mode="r")
    return (upper * _signs(upper)[..., None]).T.swapaxes(0, 1)


@jax.custom_batching.custom_vmap
def _by_cholesky_if_safe(rows: Array) -> Array:
    """Factorise the covariance itself, if knowing all other elements leaves much of each unknown.

    Rounding grows with the factor by which they would cut its variance, where a QR's grows with
    the square root. The pivots alone can miss a large factor, so the inverse is found as well.
    """
    size, limits = len(rows), np.finfo(rows.dtype)
    covariance = product(rows, rows.T)
    given = jnp.concatenate([covariance, jnp.eye(size, dtype=rows.dtype)], axis=1)

    def eliminate(number: Array, found: Array) -> Array:
        at = functools.partial(lax.dynamic_index_in_dim, index=number, keepdims=False)
        row = at(given) - at(found, axis=1) @ found
        return lax.dynamic_update_index_in_dim(found, row * lax.rsqrt(at(row)), number, 0)

    found = lax.fori_loop(np.uint32(0), np.uint32(size), eliminate, jnp.zeros_like(given))
    upper, inverse = jnp.split(found, 2, axis=1)
    variances = diagonal(covariance)
    inflation = variances * inner(inverse, inverse)  # NaN after a pivot that is not positive
    safe = (inflation < _MOST_INFLATION) & (variances > limits.tiny / limits.eps)
    return lax.cond(safe.all(), lambda: upper, lambda: _by_qr(rows))


@_by_cholesky_if_safe.def_vmap
def _by_qr_in_a_batch(size: int, batched: list[bool], rows: Array) -> tuple[Array, bool]:
    return jax.vmap(_by_qr)(rows), True  # a batched `cond` would take both ways


def _signs(upper: Array) -> Array:
    return jnp.where(diagonal(upper) < 0, -1.0, 1.0)
