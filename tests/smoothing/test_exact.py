"""What is marginalised is filled in exactly."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import smcgpu
from smcgpu.models import coin, late_fix, linear_gaussian, nile, regression
from tests.support import HALVED, KEY, NILE, WALK_DATA, assert_distributed, assert_mean, smoothings

SDS = {"sd_level": 38.0, "sd_flow": 123.0}


def test_the_halved_walk():
    paths = smcgpu.smooth(KEY, HALVED, WALK_DATA, particles=1, draws=20_000)
    assert paths.method == "exact"
    np.testing.assert_allclose(paths.log_evidence, -6.193371, rtol=1e-6)
    np.testing.assert_allclose(paths.mean, [0.772414, 1.475862, 1.868966], rtol=2e-6)
    assert_mean(paths.states, [0.772414, 1.475862, 1.868966])
    np.testing.assert_allclose(paths.sites["x"], paths.states, atol=1e-6)


def test_the_nile():
    paths = smcgpu.smooth(KEY, nile.plain, NILE, SDS, draws=20_000)
    for row, mean, sd in ((0, 1106.90, 61.96), (28, 951.25, 48.06)):
        np.testing.assert_allclose(paths.mean["level"][row], mean, atol=0.006)
        np.testing.assert_allclose(paths.var["level"][row] ** 0.5, sd, atol=0.006)
        assert_distributed(paths.states["level"][:, row], stats.norm(mean, sd), bins=30)


def linear_step(params, x, inputs):
    noise = numpyro.sample("noise", dist.Normal(jnp.zeros(params["loading"].shape[1]), 1.0))
    x = params["transition"] @ x + params["loading"] @ noise
    numpyro.sample("y", dist.Normal(params["reading"] @ x, params["error"]))
    return x


LINEAR = smcgpu.Model(lambda params: jnp.zeros(len(params["transition"])), linear_step)


def joint_posterior(params, y):
    """The mean and the covariance of all states in a row, from one dense Gaussian."""
    size, noises = params["loading"].shape
    slopes = np.zeros((len(y), size, len(y), noises))
    for row in range(len(y)):
        slopes[row] = np.tensordot(params["transition"], slopes[row - 1], 1)
        slopes[row, :, row] = params["loading"]
    seen = ~np.isnan(y.ravel())
    slopes = slopes.reshape(len(y), size, -1)
    readings = (params["reading"] @ slopes).reshape(y.size, -1)[seen] / params["error"]
    covariance = np.linalg.inv(np.eye(slopes.shape[-1]) + readings.T @ readings)
    noise = covariance @ readings.T @ y.ravel()[seen] / params["error"]
    slopes = slopes.reshape(len(y) * size, -1)
    return slopes @ noise, slopes @ covariance @ slopes.T


@pytest.mark.parametrize(
    ("size", "noises", "kind"),
    [
        *((3, 3, "dense"), (4, 1, "dense"), (60, 10, "low rank"), (5, 1, "lags")),
        *((4, 2, "low rank"), (12, 3, "low rank")),
    ],
)
def test_random_linear_models_match_a_dense_gaussian_even_if_singular(size, noises, kind):
    rng = np.random.default_rng(size)
    transition, loading = rng.normal(size=(size, size)) / size**0.5, rng.normal(size=(size, noises))
    if kind == "lags":
        transition, loading = np.vstack([transition[0], np.eye(size)[:-1]]), np.eye(size, 1)
    if kind == "low rank":
        transition = loading @ rng.normal(size=(noises, size)) / size
    params = {"transition": transition, "loading": loading, "error": 0.5}
    params["reading"] = rng.normal(size=(2, size))
    y = np.where(rng.random((9, 2)) < 0.2, np.nan, rng.normal(size=(9, 2)))
    mean, covariance = joint_posterior(params, y)

    paths = smcgpu.smooth(KEY, LINEAR, {"y": y}, params, draws=20_000)
    np.testing.assert_allclose(paths.mean.ravel(), mean, atol=2e-4)
    np.testing.assert_allclose(paths.var.ravel(), np.diag(covariance), rtol=1e-3, atol=1e-6)
    states = np.asarray(paths.states, float)
    for direction in rng.normal(size=(3, mean.size)):  # across rows, so the draws must be joint
        exact = stats.norm(direction @ mean, (direction @ covariance @ direction) ** 0.5)
        assert_distributed(states.reshape(len(states), -1) @ direction, exact, bins=30)
    made = states[:, :-1] @ transition.T + paths.sites["noise"][:, 1:] @ loading.T
    np.testing.assert_allclose(states[:, 1:], made, atol=1e-3)


def test_the_draws_share_one_covariance():
    params = {
        "transition": np.eye(20),
        "loading": np.eye(20),
        "reading": np.ones((2, 20)),
        "error": 1.0,
    }
    run = jax.jit(lambda key: smcgpu.smooth(key, LINEAR, {"y": np.ones((2, 2))}, params, draws=777))
    assert not re.search(r"777x\d\dx\d\d", run.lower(KEY).as_text())


def test_a_precise_sensor_keeps_its_small_variance():
    paths = smcgpu.smooth(KEY, linear_gaussian.model, {"y": [30.0, -12.0, 7.0]}, draws=1)
    np.testing.assert_allclose(jax.tree.leaves(paths.var)[0], 1e-4, rtol=1e-3)


def test_independent_series_are_smoothed_as_a_batch():
    model = smcgpu.Model(lambda params: jnp.zeros(50), HALVED.step)
    scales = np.linspace(-2, 2, 50)
    paths = smcgpu.smooth(KEY, model, {"y": np.outer([1, 2, 3], scales)}, draws=2)
    expected = np.outer([0.772414, 1.475862, 1.868966], scales)
    np.testing.assert_allclose(paths.mean, expected, atol=1e-5)


def test_lagged_copies_in_the_state_agree_with_the_rows_that_they_copy():
    inputs = {"command": np.ones(10), "lag": np.full(10, 3)}
    sites = smcgpu.simulate(KEY, late_fix.model, steps=10, inputs=inputs).sites
    data = {name: sites[name][0] for name in ("acceleration", "fix")}
    paths = smcgpu.smooth(KEY, late_fix.model, data, inputs=inputs, draws=50)
    filtered = smcgpu.filter(KEY, late_fix.model, data, inputs=inputs, particles=1)
    for ours, theirs in zip(*map(jax.tree.leaves, (paths.var, filtered.var)), strict=True):
        np.testing.assert_allclose(ours[-1], theirs[-1], rtol=1e-4)
        assert (ours <= theirs * 1.0001).all()
    (history,) = [x for x in jax.tree.leaves(paths.states) if x.shape[-1] > 3]
    shifts = [history[:, 1:, 1:] - history[:, :-1, :-1], history[:, 1:, :-1] - history[:, :-1, 1:]]
    assert min(abs(each).max() for each in shifts) < 1e-4


def test_a_missing_reading_can_be_filled_in():
    paths = smcgpu.smooth(KEY, HALVED, {"y": [1.0, np.nan, 3.0]}, keep=["y"], draws=20_000)
    np.testing.assert_array_equal(paths.sites["y"][:, 0], 1.0)
    exact = stats.norm(paths.mean[1], (paths.var[1] + 1) ** 0.5)
    assert_distributed(paths.sites["y"][:, 1], exact, bins=30)


def sticky_step(params, state, inputs):
    state = numpyro.sample("state", dist.Bernoulli(jnp.where(state, 0.9, 0.1)))
    numpyro.sample("y", dist.Bernoulli(jnp.where(state, 0.8, 0.2)))
    return state


@pytest.mark.parametrize("delay", [True, False])
def test_a_hidden_markov_chain(delay):
    model = smcgpu.Model(lambda params: numpyro.sample("first", dist.Bernoulli(0.5)), sticky_step)
    runs = smoothings(model, {"y": [0, 0, 1]}, delay=delay)
    assert runs.method == ("exact" if delay else "backward")
    assert_mean(runs.mean, [0.160083, 0.2, 0.440748])
    every = np.array(list(itertools.product([0, 1], repeat=3)))
    masses = np.where(every == [0, 0, 1], 0.8, 0.2).prod(1)
    masses *= np.where(np.diff(every), 0.1, 0.9).prod(1)
    shares = (runs.states[:, :, None] == every).all(-1).mean(1)
    assert_mean(shares, masses / masses.sum())
    np.testing.assert_array_equal(runs.sites["state"], runs.states)


def test_a_conjugate_prior_has_its_last_posterior_all_along_each_path():
    paths = smcgpu.smooth(KEY, coin.model, {"y": [1, 1, 0, 1]}, draws=20_000)
    (bias,), (mean,) = jax.tree.leaves(paths.states), jax.tree.leaves(paths.mean)
    np.testing.assert_array_equal(bias[:, 0], bias[:, -1])
    np.testing.assert_allclose(mean, 4 / 6, rtol=1e-6)
    assert_distributed(bias[:, 0], stats.beta(4, 2), bins=30)


def test_an_unknown_variance_scales_the_whole_path():
    x, y = np.array([[1.0], [2.0], [-1.0], [0.5]]), np.array([0.5, 1.6, -0.2, 0.1])
    paths = smcgpu.smooth(
        KEY, regression.model, {"y": y}, {"regressors": 1}, inputs={"x": x}, draws=20_000
    )
    precision = 1 + x[:, 0] @ x[:, 0]
    mean = x[:, 0] @ y / precision
    rate = 0.4 + (y @ y - precision * mean**2) / 2
    exact = stats.t(10, mean, (rate / 5 / precision) ** 0.5)
    np.testing.assert_allclose(paths.var["slopes"], exact.var(), rtol=1e-5)
    assert_distributed(paths.states["slopes"][:, 0], exact, bins=30)
    spreads = (paths.states["variance"][:, 0] / precision) ** 0.5
    assert_distributed((paths.states["slopes"][:, 0, 0] - mean) / spreads, stats.norm(), bins=30)


def test_a_partly_marginalised_model_matches_the_sum_over_its_jumps():
    """The jumps are not Markov once the level is integrated out."""
    y = np.array([1000.0, 1040.0, 700.0, 720.0, 690.0, 980.0])
    every, logs, means = np.array(list(itertools.product([0, 1], repeat=6))), [], []
    for jumps in every:
        variances = 300.0**2 + np.cumsum(np.where(jumps, 250.0, 10.0) ** 2)
        prior = np.minimum.outer(variances, variances)
        spread = prior + 80.0**2 * np.eye(6)
        logs.append(stats.multivariate_normal(cov=spread).logpdf(y - 1000))
        means.append(1000 + prior @ np.linalg.solve(spread, y - 1000))
    shares = special.softmax(logs + stats.bernoulli.logpmf(every, 0.2).sum(1))
    params = {"p_jump": 0.2, "sd_jump": 250.0, "sd_level": 10.0, "sd_flow": 80.0}
    runs = smoothings(nile.jumps, {"flow": y}, params)
    assert runs.method == "ancestral"
    assert_mean(runs.sites["jump"].mean(1), shares @ every)
    assert_mean(runs.mean["level"], shares @ means)
    assert_mean((runs.states["level"] * runs.sites["jump"]).mean(1), shares @ (means * every))
    with pytest.raises(smcgpu.ModelError, match="delay=False"):
        smcgpu.smooth(KEY, nile.jumps, {"flow": y}, params, method="backward")


def test_the_nile_jumped_in_1899():
    params = {"p_jump": 0.02, "sd_jump": 250.0, "sd_level": 10.0, "sd_flow": 125.0}
    runs = smoothings(nile.jumps, NILE, params, particles=10_000)
    assert_mean(runs.site_mean["jump"][:, 28], 0.784, given_to=5e-4)
