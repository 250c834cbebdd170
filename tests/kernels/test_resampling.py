import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from smcgpu.kernels import resampling
from smcgpu.kernels.resampling import RESAMPLERS
from smcgpu.kernels.scans import PARALLEL, SERIAL, Position
from tests.support import assert_mean, counter

each_form = pytest.mark.parametrize("scans", [SERIAL, PARALLEL], ids=["cpu", "gpu"])
each_scheme = pytest.mark.parametrize("name", RESAMPLERS)


@functools.partial(jax.jit, static_argnums=(0, 1, 3))
def ancestors(name, scans, weights, runs):
    expected = weights * (weights.size / weights.sum())
    return jax.lax.map(
        lambda run: RESAMPLERS[name](scans, counter().fold(run), expected, expected.max()),
        jnp.arange(runs),
    )


def children(name, scans, weights, runs=1):
    drawn = np.asarray(ancestors(name, scans, np.float32(weights), runs))
    return np.array([np.bincount(run, minlength=len(weights)) for run in drawn])


@each_form
@each_scheme
def test_children_average_their_expectation(name, scans):
    weights = np.array([0, 0.05, 1, 0, 0.3, 0.3, 0.71, 0.01, 0])
    counts = children(name, scans, weights, 20_000)
    assert not counts[:, weights == 0].any()
    assert_mean(counts, weights / weights.sum() * 9, 9e-4 if name == "metropolis" else 1e-6)


@each_scheme
@pytest.mark.parametrize("size", [1, 2, 3, 37, 1024])
def test_both_forms_agree_and_never_raise_the_dead(name, size):
    rng = np.random.default_rng(size)
    for spread in (0.0, 1.0, 5.0, 50.0):
        logs = np.where(rng.uniform(size=size) < 0.4, -np.inf, spread * rng.normal(size=size))
        logs[rng.integers(size)] = 0
        weights = np.exp(logs - logs.max()).astype("f4")
        serial, parallel = (ancestors(name, scans, weights, 20) for scans in (SERIAL, PARALLEL))
        # A float32 sum over a group of 16 is within 1e-6 of its share of the line.
        assert (serial != parallel).mean() <= (1e-4 if name == "systematic" else 0)
        assert (weights[np.array([serial, parallel])] > 0).all()


@each_form
def test_each_scheme_has_its_own_variance(scans):
    weights = np.array([0.1, 0.45, 0.45])  # the second particle spans 0.3 to 1.65
    variances = {
        "systematic": 0.35 * 0.65,
        "stratified": 0.7 * 0.3 + 0.65 * 0.35,
        "multinomial": 3 * 0.45 * 0.55,
        "residual": 0.35 * 0.65,
    }
    for name, variance in variances.items():
        assert_mean((children(name, scans, weights, 20_000)[:, 1] - 1.35) ** 2, variance)


@each_form
def test_every_second_weight_zero_among_2_to_the_23(scans):
    weights = np.tile([1.0, 0.0], 2**22)
    np.testing.assert_array_equal(children("systematic", scans, weights)[0], 2 * weights)


@pytest.mark.parametrize(
    ("name", "scans"),
    [
        ("systematic", SERIAL),
        ("systematic", PARALLEL),
        ("stratified", PARALLEL),
        ("multinomial", SERIAL),
        ("residual", SERIAL),
    ],
)
def test_neighbours_are_told_apart_among_2_to_the_24(name, scans):
    weights = np.random.default_rng(0).choice([0.1, 0.0, 1.0, 0.37], 2**24)
    errors = children(name, scans, weights)[0] - weights / weights.mean()
    assert not errors[weights == 0].any()
    late = slice(-(2**20), None)  # where a float32 running sum is coarsest
    for weight in (0.1, 0.37, 1.0):
        assert_mean(errors[late][weights[late] == weight], 0.0)
    if name == "systematic":
        assert (abs(errors[:-8]) < 1).all()


@each_form
@pytest.mark.parametrize("offset", [0, 2**32 - 2**8, 2**32 - 1])
def test_an_offset_at_either_end(scans, offset):
    found = resampling.systematic_at(
        scans, jnp.uint32(offset), jnp.array([2.0, 2.0, 0.0, 0.0]), 2.0
    )
    assert found.tolist() == [0, 0, 1, 1]


@each_form
def test_a_line_that_rounding_left_short_gives_the_last_child_to_the_living(scans):
    found = resampling.systematic_at(
        scans, jnp.uint32(2**32 - 1), jnp.array([1.5, 2.4999, 0, 0]), 2.5
    )
    assert found.tolist() == [0, 1, 1, 1]


@pytest.mark.parametrize("most", [7.5, 8.5, 60.5, 61.99, 62.5, 63.5, 64.5, 100.0])
def test_a_long_run_of_children_is_filled_alike_in_both_forms(most):
    expected = jnp.concatenate([jnp.array([0.5, most]), jnp.full(198, (199.5 - most) / 198)])
    for offset in np.uint32([0, 2**30, 2**31, 2**32 - 1]):
        found = jax.jit(resampling.systematic_at, static_argnums=0)(SERIAL, offset, expected, most)
        ends = PARALLEL.running_sum(Position.of(expected)).plus(Position(np.uint32(0), ~offset))
        np.testing.assert_array_equal(found, PARALLEL.parents(ends.whole))


@each_form
def test_a_quarter_weight_survives_half_the_time(scans):
    assert_mean(children("systematic", scans, [0.25, 0.75], 10_000)[:, 0] > 0, 0.5)


@pytest.mark.parametrize("name", sorted(RESAMPLERS.keys() - {"metropolis"}))
def test_the_gpu_form_has_no_serial_loop(name):
    def program(scans):
        return str(
            jax.make_jaxpr(lambda w: RESAMPLERS[name](scans, counter(), w, w.max()))(jnp.ones(99))
        )

    assert re.search(r"\b(scan|while)\[", program(SERIAL))
    assert not re.search(r"\b(scan|while)\[", program(PARALLEL))


@each_scheme
@pytest.mark.parametrize("size", [4096, 4099])
def test_no_scalar_loop_copies_a_whole_array(name, size):
    """XLA can add such a copy silently, and it makes the loop quadratic."""
    run = jax.jit(lambda w: RESAMPLERS[name](SERIAL, counter(), w, w.max()))
    with jax.default_device(jax.devices("cpu")[0]):
        program = run.lower(jnp.ones(size)).compile().as_text()
    long_loops = re.findall(r'body=(%[\w.-]+).*"known_trip_count":\{"n":"\d{4,}"', program)
    assert long_loops
    for body in long_loops:
        text = program.partition(f"\n{body} (")[2].partition("\n}")[0]
        assert text
        assert not re.search(r"\[\d{4,}[\d,]*\]\S* copy\(", text)
