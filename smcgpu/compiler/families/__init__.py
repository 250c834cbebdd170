"""Distributions as families: our kernels for the common ones, and NumPyro's for the rest."""

from typing import Any

from numpyro.distributions import Distribution

from smcgpu.compiler.families import continuous, delta, discrete, opaque
from smcgpu.compiler.families.family import Family, find_reader
from smcgpu.kernels.numerics import Shape

_READERS = continuous.READERS | discrete.READERS | delta.READERS


def read_family(distribution: Distribution, batch_shape: Shape) -> tuple[Family, tuple[Any, ...]]:
    """The family and parameters of `distribution`, expanded to `batch_shape`."""
    if reader := find_reader(distribution, _READERS):
        return reader(distribution)
    return opaque.read(distribution, batch_shape, _READERS)
