"""NumPyro's truncated distributions, on kernels that are accurate in the tails."""

from typing import Any

import numpyro.distributions as dist
from numpyro.distributions import Distribution

from smcgpu.kernels import tails
from smcgpu.kernels.numerics import as_real
from smcgpu.kernels.truncation import Truncation

TRUNCATED_TYPES = (
    dist.LeftTruncatedDistribution,
    dist.RightTruncatedDistribution,
    dist.TwoSidedTruncatedDistribution,
)
SYMMETRIC_TAILS = {
    dist.Normal: tails.NORMAL,
    dist.Laplace: tails.LAPLACE,
    dist.Logistic: tails.LOGISTIC,
    dist.Cauchy: tails.CAUCHY,
    dist.SoftLaplace: tails.SOFT_LAPLACE,
}


def has_truncation_kernel(distribution: Distribution) -> bool:
    return type(distribution) in TRUNCATED_TYPES and type(distribution.base_dist) in SYMMETRIC_TAILS


def build_truncation(distribution: Any) -> Truncation:
    base, attributes = distribution.base_dist, vars(distribution)
    low, high = (
        as_real(attributes[name]) if name in attributes else None for name in ("low", "high")
    )
    return Truncation(
        SYMMETRIC_TAILS[type(base)], as_real(base.loc), as_real(base.scale), low, high
    )
