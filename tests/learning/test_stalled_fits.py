"""`fit` returns a maximum or raises. It never returns a start that is not one."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import smcgpu
from smcgpu import ConvergenceWarning, InferenceError, Status
from tests.learning.test_boundary_gradients import DETECTIONS, SURVIVAL
from tests.support import KEY, memoryless, observing

SAMPLE = np.random.default_rng(0).normal(3.0, 2.0, 40)
ROUNDED = observing(lambda params: dist.Normal(jnp.round(params["loc"]), 2.0))


@jax.custom_jvp
def apply_faulty_identity(x):
    return x


apply_faulty_identity.defjvps(lambda tangent, output, x: tangent * jnp.nan)


def test_start_at_the_maximum_is_returned():
    model = observing(lambda params: dist.Normal(params["loc"]))
    assert smcgpu.fit(KEY, model, {"y": [1.0, 3.0]}, start={"loc": 2.0}).params["loc"] == 2.0


@pytest.mark.parametrize(
    ("algorithm", "unit"),
    [
        ("lbfgs", 1e9),
        pytest.param("lbfgs", 1e4, marks=pytest.mark.slow),
        pytest.param("gradient", 1e6, marks=pytest.mark.slow),
        pytest.param("if2", 1e6, marks=pytest.mark.slow),
    ],
)
def test_parameter_in_large_units_reaches_its_maximum(algorithm, unit):
    model = observing(lambda params: dist.Normal(params["loc"], params["sd"]))
    options = {"start": {"loc": 0.0, "sd": unit}, "constraints": {"sd": dist.constraints.positive}}
    result = smcgpu.fit(KEY, model, {"y": unit * SAMPLE}, algorithm=algorithm, **options)
    estimates = np.array([result.params["loc"], result.params["sd"]]) / unit
    standard_error = SAMPLE.std() / len(SAMPLE) ** 0.5
    tolerance = standard_error / (100 if algorithm == "lbfgs" else 2)
    np.testing.assert_allclose(estimates, [SAMPLE.mean(), SAMPLE.std()], atol=tolerance)


@pytest.mark.slow
def test_start_at_a_stationary_point_reaches_the_maximum():
    model = observing(lambda params: dist.Normal(params["root"] ** 2, 2.0))
    result = smcgpu.fit(KEY, model, {"y": SAMPLE}, start={"root": 0.0})
    np.testing.assert_allclose(result.params["root"] ** 2, SAMPLE.mean(), atol=3e-3)


@pytest.mark.parametrize("algorithm", [pytest.param("lbfgs", marks=pytest.mark.slow), "gradient"])
def test_rounded_parameter_raises(algorithm):
    with pytest.raises(InferenceError, match=r"\['loc'\].*gradient is zero"):
        smcgpu.fit(KEY, ROUNDED, {"y": SAMPLE}, start={"loc": -7.0}, algorithm=algorithm)


@pytest.mark.slow
def test_rounded_parameter_gives_a_status_under_jit():
    result = jax.jit(lambda key: smcgpu.fit(key, ROUNDED, {"y": SAMPLE}, start={"loc": -7.0}))(KEY)
    assert result.status == Status.STALLED
    assert np.isnan(result.log_evidence)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["lbfgs", "gradient"])
def test_nan_gradient_raises(algorithm):
    model = observing(lambda params: dist.Normal(apply_faulty_identity(params["loc"])))
    with pytest.raises(InferenceError, match=r"\['loc'\].*NaN or infinite"):
        smcgpu.fit(KEY, model, {"y": SAMPLE}, start={"loc": 0.0}, algorithm=algorithm)


@pytest.mark.slow
def test_parameter_without_effect_raises_and_an_element_without_effect_warns():
    def observe(params, inputs):
        numpyro.sample("y", dist.Normal(params["loc"] + params["slopes"] @ inputs["x"]))

    def run_fit(x):
        start = {"loc": 0.0, "slopes": np.zeros(2)}
        return smcgpu.fit(KEY, model, {"y": SAMPLE}, inputs={"x": x}, start=start)

    model = memoryless(observe)
    with pytest.raises(InferenceError, match=r"\['slopes'\].*does not change"):
        run_fit(np.zeros((40, 2)))
    with pytest.warns(ConvergenceWarning, match=r"some elements of \['slopes'\]"):
        run_fit(np.linspace([0, 0], [1, 0], 40))


def test_survival_probability_reaches_its_maximum():
    options = {"start": {"theta": 0.3}, "constraints": {"theta": dist.constraints.unit_interval}}
    result = smcgpu.fit(KEY, SURVIVAL, {"y": DETECTIONS}, **options)
    np.testing.assert_allclose(result.params["theta"], 0.839, atol=1e-3)
