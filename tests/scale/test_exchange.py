"""Resampling across devices gives just what it gives on one."""

import functools

import jax
import numpy as np
import pytest

from smcgpu.kernels import exchange, resampling
from smcgpu.kernels.scans import SERIAL
from smcgpu.kernels.spreading import Spread
from tests.support import counter

pytestmark = pytest.mark.devices


def weights_to_try(size):
    rng = np.random.default_rng(size)
    yield np.ones(size)
    for spread in (0.1, 1.0, 10.0):
        yield np.exp(spread * rng.normal(size=size)) * (rng.uniform(size=size) < 0.9)
    for piled in np.array_split(np.arange(size), 4):
        yield np.isin(np.arange(size), piled) * rng.uniform(size=size)
    yield from np.eye(size)[[0, size // 2, -1]]


@pytest.mark.parametrize(
    ("name", "count", "size"),
    [
        *((name, 4, 1024) for name in resampling.RESAMPLERS),
        ("systematic", 2, 34),
        ("systematic", 3, 999),
        ("systematic", 4, 4),
    ],
)
def test_children_and_what_they_inherit_are_as_on_one_device(name, count, size):
    spread, values = Spread.over(jax.devices("cpu")[:count]), np.arange(2 * size).reshape(size, 2)

    @functools.partial(jax.jit, static_argnums=0)
    def inherited(shared, expected):
        scans = exchange.scans_over(spread.mesh) if shared else SERIAL
        ancestors = resampling.RESAMPLERS[name](scans, counter(), expected, expected.max())
        return (spread if shared else resampling).inherit(jax.numpy.asarray(values), ancestors)

    for weights in weights_to_try(size):
        expected = np.float32(weights / weights.mean())
        shared, alone = inherited(True, expected), inherited(False, expected)
        assert (weights[np.asarray(shared)[:, 0] // 2] > 0).all()
        # Independent points are scaled by a sum of reals, whose rounding depends on its order.
        unlike = (np.asarray(shared) != np.asarray(alone)).mean()
        assert unlike <= (2 / size if name in ("multinomial", "residual") else 0)
