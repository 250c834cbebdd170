"""A value that is certain, whole or real."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from smcgpu.compiler.families.family import Family, Readers
from smcgpu.kernels.densities import point_mass
from smcgpu.kernels.numerics import as_real

_Delta = functools.partial(
    Family,
    "Delta",
    "a value that is not NaN",
    scorable=False,
    valid=lambda point, log_density: point == point,
    draw=lambda counter, shape, point, log_density: point,
    log_density=lambda value, point, log_density: point_mass(value, point) + log_density,
)
WHOLE, REAL = DELTAS = _Delta(discrete=True), _Delta()


def _read(d: Any) -> tuple[Family, tuple[Array, ...]]:
    point = jnp.asarray(d.v)
    share = as_real(d.log_density)[(..., *[None] * d.event_dim)] / max(math.prod(d.event_shape), 1)
    if jnp.issubdtype(point.dtype, jnp.floating):
        return REAL, (as_real(point), share)
    return WHOLE, (point.astype(int), share)


READERS: Readers = {dist.Delta: _read}
