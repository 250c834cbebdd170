"""An inverse Wishart covariance, shared by the rows of Gaussian vectors and matrices.

Each column of such a matrix is a block, and all are treated alike. Their noise terms are
correlated across blocks by the covariance, and independent otherwise.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from smcgpu.compiler.beliefs.values import Child, Formed, Hyper, Scaled, pick
from smcgpu.compiler.forms import Form
from smcgpu.compiler.site import Site
from smcgpu.kernels import inverse_wishart
from smcgpu.kernels.matrices import cholesky, diagonal, matvec
from smcgpu.kernels.numerics import as_real
from smcgpu.kernels.random import Counter


def born(form: Form, parameters: Sequence[Array]) -> tuple[Hyper, Scaled]:
    return tuple(parameters), Scaled(
        as_real(jnp.ones(form.node.shape)), jnp.asarray(form.indices, np.int32)
    )


def typical(form: Form, hyper: Hyper) -> Array:
    return hyper[1] / hyper[0]


def draw(form: Form, counter: Counter, hyper: Hyper) -> Array:
    return inverse_wishart.draw(counter, form.node.shape, *hyper)


def value(formed: Formed, variables: Array) -> Array:
    return formed.scaled.k * pick(variables.ravel(), formed.scaled.which)


def moments(formed: Formed, hyper: Hyper) -> tuple[Array, Array]:
    (df, scale), k = hyper, formed.scaled.k
    spare, own = df - len(scale), diagonal(scale)
    squares = (spare + 1) * scale**2 + (spare - 1) * own[:, None] * own
    variance = squares / (spare * (spare - 1) ** 2 * jnp.maximum(spare - 3, 0.0))
    return value(formed, scale / jnp.maximum(spare - 1, 0.0)), k * value(formed, variance)


def child(site: Site, parameters: Sequence[Any]) -> Child:
    raise AssertionError("its children are all scheduled as Gaussian sites")


@dataclasses.dataclass(frozen=True)
class Precision:
    def absorb(self, hyper: Hyper, innovations: Array, seen: Array) -> tuple[Array, Hyper]:
        def by_row(hyper: Hyper, row: tuple[Array, Array]) -> tuple[Hyper, Array]:
            (df, scale), (innovation, counted) = hyper, row
            density = jnp.where(counted, inverse_wishart.log_predictive(innovation, df, scale), 0.0)
            return (
                df + counted,
                scale + jnp.where(counted, innovation[:, None] * innovation, 0.0),
            ), density

        hyper, densities = lax.scan(
            by_row, hyper, (innovations, seen.all(-1)), unroll=len(seen) == 1
        )
        return densities.sum(), hyper

    def scaled(self, variables: Array, standard: Array) -> Array:
        return matvec(cholesky(variables), standard)

    def variances(self, hyper: Hyper) -> Array:
        df, scale = hyper
        return diagonal(scale) / jnp.maximum(df - len(scale) - 1, 0.0)
