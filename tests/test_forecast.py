"""Forecasts, and checks of one-step predictions."""

import pickle

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import smcgpu
from smcgpu import ModelError
from smcgpu.models import coin, nile, poisson_gaussian
from tests.support import (
    KEY,
    NILE,
    THETA,
    UNLIKELY,
    WALK,
    WALK_DATA,
    assert_distributed,
    assert_mean,
    memoryless,
    replicates,
)

SDS = {"sd_level": 38.0, "sd_flow": 123.0}


def streamed(key, model, data, params, particles):
    stream = smcgpu.Stream(key, model, params, particles=particles)
    stream.extend(data)
    return stream


@pytest.mark.parametrize("fit", [smcgpu.filter, smcgpu.smooth, streamed])
def test_one_exact_particle_gives_the_whole_forecast(fit):
    result = fit(KEY, nile.plain, NILE, SDS, particles=1)
    future = smcgpu.forecast(KEY, nile.plain, result, steps=3, draws=50_000)
    variance = 63.3043**2 + 3 * 38**2
    assert_distributed(future.states["level"][:, 2], stats.norm(799.0574, variance**0.5))
    assert_distributed(future.sites["flow"][:, 2], stats.norm(799.0574, (variance + 123**2) ** 0.5))


@pytest.mark.parametrize("delay", [True, False])
def test_a_forecast_carries_the_unknowns_uncertainty_under_jit_and_vmap(delay):
    def run(key):
        result = smcgpu.filter(key, THETA, {"y": [2.0]}, delay=delay, move=None, particles=4000)
        return smcgpu.forecast(jax.random.fold_in(key, 1), THETA, result, steps=2).sites["y"]

    y = jax.jit(jax.vmap(run))(jax.random.split(KEY, 40))
    assert_mean(y.mean(1), [2 / 3, 2 / 3])
    assert_mean(y.prod(-1).mean(1), 4 / 9 + 2 / 3)


def test_a_marginalised_prior_is_drawn_once_for_each_future():
    result = smcgpu.filter(KEY, coin.model, {"y": [1, 1, 0]}, particles=1)
    heads = smcgpu.forecast(KEY, coin.model, result, steps=6, draws=50_000).sites["y"].sum(1)
    assert_distributed(heads, stats.betabinom(6, 3, 2))


def test_time_and_inputs_go_on():
    model = memoryless(lambda params, inputs: inputs["t"] * inputs["gain"] + params["base"])
    result = smcgpu.filter(KEY, model, {}, {"base": 0.5}, inputs={"gain": [1, 1, 1]})
    result = pickle.loads(pickle.dumps(result))
    future = smcgpu.forecast(KEY, model, result, steps=2, inputs={"gain": [10.0, 0.5]}, draws=1)
    np.testing.assert_array_equal(future.states, [[30.5, 2.5]])
    with pytest.raises(ModelError, match="'gain' was not found"):
        smcgpu.forecast(KEY, model, result, steps=2)


def test_a_result_that_does_not_fit_is_refused():
    result = smcgpu.filter(KEY, WALK, WALK_DATA)
    with pytest.raises(ModelError, match="another model"):
        smcgpu.forecast(KEY, coin.model, result, steps=1)
    with pytest.raises(ModelError, match="from filter, smooth"):
        smcgpu.forecast(KEY, WALK, result.mean, steps=1)
    with pytest.raises(ModelError, match="batch"):
        smcgpu.forecast(KEY, WALK, replicates(WALK, WALK_DATA, runs=2), steps=1)


def test_a_forecast_from_a_failed_run_fails():
    @jax.jit
    def run(sd):
        result = smcgpu.filter(KEY, WALK, {"y": [1.0]}, {"sd": sd})
        return smcgpu.forecast(KEY, WALK, result, steps=1).status

    assert (run(1.0), run(-1.0)) == (smcgpu.Status.OK, smcgpu.Status.INVALID_PARAMETER)


@pytest.mark.parametrize("delay", [True, False])
def test_one_step_predictions_are_the_kalman_filters(delay):
    predicted = replicates(WALK, WALK_DATA, predict=True, delay=delay).predicted
    exact = stats.norm([0.0, 0.5, 1.4], np.sqrt([2.0, 2.5, 2.6]))
    assert_mean(predicted.mean["y"], exact.mean())
    assert_mean(predicted.quantiles[0.95]["y"], exact.ppf(0.95))
    assert_mean(predicted.ranks["y"], exact.cdf(WALK_DATA["y"]))


def test_asking_for_predictions_changes_no_estimate():
    plain, checked = (
        smcgpu.filter(KEY, WALK, WALK_DATA, delay=False, predict=asked) for asked in (False, True)
    )
    np.testing.assert_allclose(plain.mean, checked.mean, rtol=1e-6)


@pytest.mark.filterwarnings("ignore::smcgpu.CollapseWarning")  # at the rare huge count
def test_the_right_model_of_counts_is_calibrated_and_a_wrong_one_is_not():
    counts = np.array(
        smcgpu.simulate(KEY, poisson_gaussian.model, steps=1500).sites["count"][0], float
    )
    counts[::10] = np.nan

    def too_narrow(params, inputs):
        numpyro.sample("count", dist.Poisson(3.0))

    right = smcgpu.filter(KEY, poisson_gaussian.model, {"count": counts}, predict=True).predicted
    wrong = smcgpu.filter(KEY, memoryless(too_narrow), {"count": counts}, predict=True).predicted
    assert np.isnan(right.ranks["count"][::10]).all()
    assert right.calibration()["count"] > UNLIKELY > wrong.calibration()["count"]
    assert abs(right.coverage(0.9)["count"] - 0.9) < 4.5 * (0.09 / 1350) ** 0.5
