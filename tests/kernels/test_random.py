import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from smcgpu.kernels import random
from smcgpu.kernels.numerics import plain_log
from tests.support import assert_distributed, assert_mean, counter

SIZE = 10**6


@pytest.mark.parametrize(
    ("words", "key", "expected"),
    [  # Random123's known answers for 13 rounds
        ((0, 0), (0, 0), (0x9D1C5EC6, 0x8BD50731)),
        ((2**32 - 1,) * 2, (2**32 - 1,) * 2, (0xFD36D048, 0x2D17272C)),
        ((0x243F6A88, 0x85A308D3), (0x13198A2E, 0x03707344), (0xBA3E4725, 0xF27D669E)),
    ],
)
def test_threefry_gives_the_published_answers(words, key, expected):
    assert tuple(map(int, random.threefry(*map(np.uint32, key + words)))) == expected


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize(
    ("sampler", "exact"),
    [
        (random.uniform, stats.uniform()),
        (random.normal, stats.norm()),
        (random.exponential, stats.expon()),
    ],
)
def test_draws_have_their_distribution(sampler, exact, x64):
    with jax.enable_x64(x64):
        draws = jax.jit(lambda c: sampler(c.at(jnp.arange(4 * SIZE))))(counter())
    assert draws.dtype == (np.float64 if x64 else np.float32)
    assert_distributed(draws, exact)


def test_neighbouring_addresses_are_independent():
    base, index = counter(), jnp.arange(SIZE // 4)
    streams = [
        base.at(index),
        base.at(index + 1),
        counter(1).at(index),
        base.fold(0).at(index),
        base.fold(1).at(index),
        base.fork("a").at(index),
        base.fork("a").fork("a").at(index),
        base.fork("a").fork("b").at(index),
        base.fork("b").fork("a").at(index),
    ]
    draws = np.array([*map(random.normal, streams), random.normal(base.at(7), index.shape)])
    first, second = np.triu_indices(len(draws), 1)
    assert_mean((draws[first] * draws[second]).T, 0.0)
    assert_mean((draws[first] ** 2 * draws[second] ** 2).T, 1.0)


def test_a_draw_does_not_depend_on_who_else_is_drawn():
    everyone = counter().at(jnp.arange(100)).words()[0]
    np.testing.assert_array_equal(counter().at(jnp.arange(60, 70)).words()[0], everyone[60:70])


def test_plain_log_is_right_to_rounding():
    x = np.concatenate([np.geomspace(1e-30, 1, 10_001), np.linspace(0.5, 1, 10_001)]).astype("f4")
    np.testing.assert_allclose(plain_log(jnp.array(x)), np.log(x, dtype=float), rtol=3e-7)


def test_an_index_is_the_top_half_of_an_exact_product():
    words = np.append(np.random.default_rng(0).integers(2**32, size=999), [0, 2**32 - 1])
    for count in (1, 1000, 2**16 - 1, 2**16, 10**9 + 7, 2**30):
        found = random.index_below(jnp.asarray(words.astype(np.uint32)), count)
        np.testing.assert_array_equal(found, words * count >> 32)
