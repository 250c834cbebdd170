"""A plain call that 32 bits cannot get right runs in 64 bits, and says so."""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import smcgpu
from smcgpu import InferenceError, ModelError, Status
from smcgpu.models import nile
from tests.precision import cases
from tests.precision.cases import DRIFT, LARGE_OFFSET, ORDINARY, TINY_INCREMENT
from tests.support import (
    KEY,
    NILE,
    WALK,
    WALK_DATA,
    assert_mean,
    kalman,
    memoryless,
    observing,
    walk_step,
)

OFFSET_DATA = {"y": cases.simulate_drift(LARGE_OFFSET, 1000)}
OFFSET_EVIDENCE, OFFSET_MEAN, OFFSET_VARIANCE = cases.filter_drift(LARGE_OFFSET, OFFSET_DATA["y"])


@pytest.mark.parametrize(("params", "row_count"), [(LARGE_OFFSET, 1000), (TINY_INCREMENT, 20_000)])
def test_drifting_state_matches_float64_kalman_filter(params, row_count):
    series = cases.simulate_drift(params, row_count)
    evidence, mean, variance = cases.filter_drift(params, series)
    result = smcgpu.filter(KEY, DRIFT, {"y": series}, params)
    np.testing.assert_allclose(result.log_evidence, evidence, atol=1e-5, rtol=0)
    np.testing.assert_allclose(result.mean[-1], mean, atol=1e-5 * variance**0.5, rtol=0)
    assert result.precision == result.to_xarray().attrs["precision"] == "float64"
    assert f"ran in float64: {result.precision_reason}" in repr(result)
    assert not jax.config.jax_enable_x64

    compiled = jax.jit(lambda y: smcgpu.filter(KEY, DRIFT, {"y": y}, params))(series)
    assert compiled.status == Status.PRECISION_LOST
    assert np.isnan(compiled.log_evidence)
    with pytest.raises(InferenceError, match="jax_enable_x64"):
        compiled.check()


def test_ordinary_model_stays_in_float32():
    result = smcgpu.filter(KEY, DRIFT, {"y": cases.simulate_drift(ORDINARY, 1000)}, ORDINARY)
    assert (result.precision, result.precision_reason) == ("float32", None)
    assert result.mean.dtype == np.float32


def test_random_scales_are_right_in_the_selected_precision():
    rng, precisions = np.random.default_rng(0), set()
    for _ in range(60):
        step_sd = 10 ** rng.uniform(-6, 3)
        start, drift, noise_sd = step_sd * 10 ** rng.uniform([0, -1, -1], [9, 2, 3])
        params = {"start": start, "start_sd": noise_sd, "drift": drift}
        params |= {"step_sd": step_sd, "noise_sd": noise_sd}
        series = cases.simulate_drift(params, 1000)
        evidence, mean, variance = cases.filter_drift(params, series)
        result = smcgpu.filter(KEY, DRIFT, {"y": series}, params)
        precisions.add(result.precision)
        assert abs(float(result.log_evidence) - evidence) < 0.05, params
        assert abs(float(result.mean[-1]) - mean) < 0.05 * variance**0.5, params
    assert precisions == {"float32", "float64"}


def test_smooth_forecast_and_log_density_use_float64():
    paths = smcgpu.smooth(KEY, DRIFT, OFFSET_DATA, LARGE_OFFSET, draws=2000)
    np.testing.assert_allclose(paths.mean[-1], OFFSET_MEAN, atol=1e-5, rtol=0)
    future = smcgpu.forecast(KEY, DRIFT, paths, steps=100)
    assert paths.precision == future.precision == "float64"
    assert_mean(future.states[:, -1] - OFFSET_MEAN, 100 * 0.2, 4 * (OFFSET_VARIANCE / 2000) ** 0.5)
    density = smcgpu.log_density(DRIFT, OFFSET_DATA, LARGE_OFFSET)
    np.testing.assert_allclose(density, OFFSET_EVIDENCE, atol=1e-5, rtol=0)


def test_forecast_promotes_a_float32_result():
    data, inputs = {"y": cases.simulate_drift(ORDINARY, 5)}, {"jump": np.zeros(5)}
    result = smcgpu.filter(KEY, DRIFT, data, ORDINARY, inputs=inputs)
    future = smcgpu.forecast(KEY, DRIFT, result, steps=3, inputs={"jump": [2.0**30, 0.0, 0.0]})
    assert (result.precision, future.precision) == ("float32", "float64")
    assert_mean(future.states[:, -1] - 2**30, float(result.mean[-1]) + 3 * 0.2)


def test_simulation_keeps_a_small_deterministic_increment():
    model = smcgpu.Model(lambda params: 1000.0, lambda params, x, inputs: x + 1e-5)
    states = smcgpu.simulate(KEY, model, steps=100).states
    np.testing.assert_allclose(states[0, -1], 1000.001, rtol=1e-12)


def test_infer_uses_float64_for_a_large_offset():
    def program(readings):
        mean = numpyro.sample("mean", dist.Normal(1e6, 1.0))
        numpyro.sample("y", dist.Normal(mean, 0.5), obs=readings)

    residuals = np.array([0.31, -0.22, 0.53, 0.14])
    result = smcgpu.infer(KEY, program, (1e6 + residuals,))
    expected = stats.multivariate_normal(np.zeros(4), 1 + np.eye(4) / 4).logpdf(residuals)
    np.testing.assert_allclose(result.log_evidence, expected, atol=1e-7)


DRIFT_GRID = np.linspace(0.1, 0.3, 41)
UNKNOWN_DRIFT = dataclasses.replace(
    DRIFT, prior=lambda: {"drift": numpyro.sample("drift", dist.Uniform(0.1, 0.3))}
)
KNOWN_PARAMS = {name: value for name, value in LARGE_OFFSET.items() if name != "drift"}


def compute_drift_posterior():
    """Return the mean and sd. The likelihood is Gaussian, and far inside the prior's support."""
    evidences = [
        cases.filter_drift(LARGE_OFFSET | {"drift": drift}, OFFSET_DATA["y"])[0]
        for drift in DRIFT_GRID[::20]
    ]
    curvature, slope, _ = np.polyfit(DRIFT_GRID[::20], evidences, 2)
    return -slope / (2 * curvature), (-2 * curvature) ** -0.5


def test_fit_uses_float64():
    mean, sd = compute_drift_posterior()
    result = smcgpu.fit(KEY, UNKNOWN_DRIFT, OFFSET_DATA, KNOWN_PARAMS, start={"drift": 0.15})
    assert result.precision == "float64"
    assert abs(result.params["drift"] - mean) < 0.01 * sd


@pytest.mark.slow
@pytest.mark.parametrize("method", [smcgpu.pmmh, smcgpu.smc2, smcgpu.particle_gibbs])
def test_parameter_methods_use_float64(method):
    mean, sd = compute_drift_posterior()
    options = {"param_particles": 400} if method is smcgpu.smc2 else {"warmup": 150, "draws": 200}
    result = method(KEY, UNKNOWN_DRIFT, OFFSET_DATA, KNOWN_PARAMS, **options)
    assert result.precision == "float64"
    assert abs(result.draws["drift"].mean() - mean) < 4 * sd / 100**0.5  # 100 effective draws


def test_numpy_constants_are_not_rounded_by_the_float32_attempt():
    offsets = np.array([5.4e6 + 0.1, 0.3])
    add_offsets = jax.jit(lambda x: x + offsets)

    def step(params, state, inputs):
        numpyro.sample("y", dist.Normal((add_offsets(state) + offsets).sum(), 0.1))
        return state

    residuals = np.array([0.0, 0.0])
    data = {"y": 2 * offsets.sum() + residuals}
    result = smcgpu.filter(KEY, smcgpu.Model(lambda params: 0.0, step), data)
    expected = stats.norm.logpdf(residuals, scale=0.1).sum()
    np.testing.assert_allclose(result.log_evidence, expected, atol=1e-6)
    assert jax.jit(lambda x: x * offsets)(1.0).dtype == np.float32


def test_negative_integer_exponent_in_params_is_a_python_power():
    model = smcgpu.Model(WALK.init, lambda p, x, inputs: walk_step({"sd": 2 ** p["k"]}, x, inputs))
    series, one = np.arange(1.0, 5.0), np.eye(1)
    expected = kalman(series[:, None], one, one / 4, one, one, np.zeros(1), 0 * one)[0]
    result = smcgpu.filter(KEY, model, {"y": series}, {"k": -1})
    np.testing.assert_allclose([result.log_evidence, -9.41], expected, atol=5e-3)


def test_negative_integer_exponent_in_inputs_is_an_error_as_in_numpy():
    model = memoryless(lambda params, inputs: walk_step({}, 1.0 * 2 ** inputs["k"], inputs))
    with pytest.raises(InferenceError, match=r"test_calls.py:\d+.*negative integer power"):
        smcgpu.filter(KEY, model, WALK_DATA, inputs={"k": [1, -1, 2]})
    assert smcgpu.filter(KEY, model, WALK_DATA, inputs={"k": [1, 0, 2]}).precision == "float32"


@pytest.mark.parametrize("price", [50_000, jnp.int32(50_000)])
def test_integer_product_does_not_overflow(price):
    quantities = np.where(np.arange(100) == 41, 60_000, 2)
    data, inputs = {"y": np.ones(100)}, {"quantity": quantities}
    result = smcgpu.filter(KEY, cases.PRODUCT, data, {"price": price}, inputs=inputs)
    expected = stats.norm.logpdf(1.0, 50_000 * quantities / 1e9).sum()
    np.testing.assert_allclose(result.log_evidence, expected, rtol=1e-12)
    assert "too large for int32" in result.precision_reason


def test_integer_overflow_under_jit_is_a_status():
    @jax.jit
    def get_status(quantities):
        inputs = {"quantity": quantities}
        return smcgpu.filter(KEY, cases.PRODUCT, WALK_DATA, {"price": 50_000}, inputs=inputs).status

    assert get_status(np.array([1, 60_000, 1])) == Status.COUNT_OVERFLOW
    assert get_status(np.array([1, 40_000, 1])) == Status.OK


def test_carried_integer_total_does_not_overflow():
    model = smcgpu.Model(lambda params: 0, lambda params, total, inputs: total + 10**8)
    assert smcgpu.simulate(KEY, model, steps=50).states[0, -1] == 5 * 10**9


def test_epoch_seconds_less_a_carried_time_are_exact():
    data, inputs = {"y": cases.READINGS}, {"time": cases.TIMES}
    result = smcgpu.filter(KEY, cases.ELAPSED, data, inputs=inputs)
    np.testing.assert_allclose(result.log_evidence, cases.ELAPSED_EVIDENCE, rtol=1e-12)


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_fine_series_is_promoted_from_any_source(convert):
    params = {"start": 1e6, "start_sd": 1.0, "drift": 0.0, "step_sd": 1.0, "noise_sd": 1.0}
    series = convert(cases.simulate_drift(params, 1000))
    result = smcgpu.filter(KEY, DRIFT, {"y": series}, params)
    expected = cases.filter_drift(params, np.asarray(series, float))[0]
    np.testing.assert_allclose(result.log_evidence, expected, atol=1e-6, rtol=0)


def test_series_erased_by_the_callers_float32_is_an_error():
    params = ORDINARY | {"start": 1e9}
    series = cases.simulate_drift(params, 5).astype(np.float32)
    with pytest.raises(InferenceError, match="already lost"):
        smcgpu.filter(KEY, DRIFT, {"y": series}, params)


@pytest.mark.parametrize("unit", [1e-30, 1e30])
def test_extreme_units_use_float64(unit):
    params = {name: value * unit for name, value in ORDINARY.items()}
    series = cases.simulate_drift(params, 1000)
    result = smcgpu.filter(KEY, DRIFT, {"y": series}, params)
    evidence, _, variance = cases.filter_drift(params, series)
    np.testing.assert_allclose([result.log_evidence, result.var[-1]], [evidence, variance], 1e-9)


def test_constant_steps_of_a_time_grid_stay_in_float32():
    steps = np.diff(1891 + np.arange(25) / 12)
    assert len(set(steps)) > 1
    result = smcgpu.filter(KEY, DRIFT, {"y": np.full(24, 50.0)}, ORDINARY, inputs={"jump": steps})
    expected = cases.filter_drift(ORDINARY, np.full(24, 50.0), 1 / 12)[0]
    assert result.precision == "float32"
    np.testing.assert_allclose(result.log_evidence, expected, rtol=1e-5)


def test_debug_settings_do_not_break_a_healthy_model():
    params = {"sd_flow": 123.0}
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.debug_nans(True))
        stack.enter_context(jax.numpy_rank_promotion("raise"))
        stack.enter_context(jax.numpy_dtype_promotion("strict"))

        def compute_evidence(sd_level):
            return smcgpu.filter(
                KEY, nile.plain, NILE, params | {"sd_level": sd_level}
            ).log_evidence

        plain = compute_evidence(38.0)
        traced, slope = jax.jit(jax.value_and_grad(compute_evidence))(38.0)
        stream = smcgpu.Stream(KEY, nile.plain, params | {"sd_level": 38.0})
        stream.extend(NILE)
        assert stream.particles["level"].shape == (1000,)
        assert jax.config.jax_debug_nans
    np.testing.assert_allclose([plain, traced, stream.log_evidence], compute_evidence(38.0), 1e-6)
    assert np.isfinite(slope)


def test_empty_column_is_an_error_unless_named_as_missing():
    data = {"y": [np.nan] * 3}
    with pytest.raises(ModelError, match=r"data\['y'\] is NaN in all of its 3 rows"):
        smcgpu.filter(KEY, WALK, data)
    np.testing.assert_allclose(smcgpu.filter(KEY, WALK, data, missing=["y"]).var, [1, 2, 3], 1e-6)


def test_check_after_jit_and_vmap_gives_the_collapse_warning():
    def run_filter(outlier):
        return smcgpu.filter(KEY, WALK, {"y": jnp.array([0.0, outlier])}, delay=False)

    batch = jax.jit(jax.vmap(run_filter))(jnp.array([1.0, 40.0]))
    with pytest.warns(smcgpu.CollapseWarning, match=r"Run 1 of the batch.*row 1"):
        batch.check()
    with pytest.warns(smcgpu.CollapseWarning, match=r"^The population collapsed at row 1"):
        jax.tree.map(lambda x: x[1], batch).check()


def test_counts_of_a_large_dirichlet_prior_pass_two_to_the_24th():
    def step(params, probabilities, inputs):
        numpyro.sample("y", dist.Categorical(probabilities))
        return probabilities

    counts = np.full(20, 2.0**24)
    model = smcgpu.Model(lambda params: numpyro.sample("p", dist.Dirichlet(counts)), step)
    result = smcgpu.filter(KEY, model, {"y": np.zeros(100)}, particles=1)
    np.testing.assert_allclose(result.mean[-1, 0], (2**24 + 100) / (20 * 2**24 + 100), rtol=1e-12)


def test_probability_that_rounds_to_one_is_not_impossible():
    model = observing(lambda params: dist.Bernoulli(jax.nn.sigmoid(params["logit"])))
    density = smcgpu.log_density(model, {"y": [0]}, {"logit": 20.0})
    np.testing.assert_allclose(density, -np.logaddexp(0, 20.0), rtol=1e-8)


@pytest.mark.parametrize("is_drawn", [True, False])
def test_integer_total_that_wraps_midway_under_jit_is_a_status(is_drawn):
    def step(params, total, inputs):
        rate = params["rate"]
        total += numpyro.sample("count", dist.Poisson(rate)) if is_drawn else rate
        numpyro.sample("y", dist.Normal(total / rate, 1.0))
        return total

    @jax.jit
    def run_filter(rate):
        # With a rate of 1e8 the total wraps at row 21, and is small and positive again at the end.
        model, data = smcgpu.Model(lambda params: 0, step), {"y": np.arange(1.0, 46)}
        result = smcgpu.filter(KEY, model, data, {"rate": rate}, particles=8)
        return result.status, result.log_evidence

    status, log_evidence = run_filter(10**8)
    assert status == Status.COUNT_OVERFLOW
    assert np.isnan(log_evidence)
    status, log_evidence = run_filter(10**7)
    assert status == Status.OK
    # The total's variance at row t is t / rate in the units of y, which changes the sum by 5e-5.
    np.testing.assert_allclose(log_evidence, 45 * stats.norm.logpdf(0), atol=1e-3)


def test_factor_that_cancels_only_in_a_tail_is_no_failure_under_jit():
    def step(params, level, inputs):
        upper, lower = (jax.scipy.stats.norm.cdf(inputs["y"] + x, level) for x in (0.5, -0.5))
        numpyro.factor("rounded", jnp.log(upper - lower + 1e-18))
        return level - 5.8 * (inputs["t"] == 999)  # the next row would be far in the tail

    def run_filter(y):
        result = smcgpu.filter(KEY, smcgpu.Model(lambda params: 0.0, step), {}, inputs={"y": y})
        return result.status, result.log_evidence

    status, log_evidence = jax.jit(run_filter)(np.zeros(1000))
    assert status == Status.OK
    np.testing.assert_allclose(log_evidence, 1000 * np.log(2 * stats.norm.cdf(0.5) - 1), rtol=1e-5)
