"""Gradients, recompilation, memory, and leaving JAX and NumPyro as they were found."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import smcgpu
from benchmarks.workloads import WORKLOADS
from smcgpu.kernels.resampling import RESAMPLERS
from smcgpu.models import nile
from tests.support import KEY, NILE, WALK, WALK_DATA, assert_mean, kalman, memoryless


def slopes(model, data, name, at, **options):
    def log_evidence(value, key):
        return smcgpu.filter(
            key, model, data, {name: value}, particles=20_000, delay=False, **options
        ).log_evidence

    return jax.jit(jax.vmap(jax.grad(log_evidence), (None, 0)))(at, jax.random.split(KEY, 40))


def slope_of(function, at):
    return (function(at + 1e-5) - function(at - 1e-5)) / 2e-5


@pytest.mark.parametrize("threshold", [0, 0.5, 1])
def test_the_gradient_is_consistent_through_resampling(threshold):
    def exact(sd):
        one = np.eye(1)
        return kalman(WALK_DATA["y"][:, None], one, sd**2 * one, one, one, np.zeros(1), 0 * one)[0]

    assert_mean(slopes(WALK, WALK_DATA, "sd", 0.8, ess_threshold=threshold), slope_of(exact, 0.8))


@pytest.mark.parametrize(
    ("make", "mass"),
    [
        (dist.Bernoulli, stats.bernoulli.pmf),
        (lambda p: dist.Binomial(4, p), lambda k, p: stats.binom.pmf(k, 4, p)),
        (
            lambda p: dist.ZeroInflatedPoisson(p, 2.0),
            lambda k, p: p * (k == 0) + (1 - p) * stats.poisson.pmf(k, 2),
        ),
    ],
)
def test_the_gradient_is_consistent_through_discrete_draws(make, mass):
    def body(params, inputs):
        numpyro.sample("y", dist.Normal(numpyro.sample("k", make(params["p"])), 1.0))

    def exact(p):
        counts = np.arange(30)
        return np.log(stats.norm.pdf(WALK_DATA["y"][:, None], counts) @ mass(counts, p)).sum()

    assert_mean(slopes(memoryless(body), WALK_DATA, "p", 0.3), slope_of(exact, 0.3))


def test_a_negative_binomial_of_mean_zero_has_a_gradient():
    def body(params, inputs):
        numpyro.sample("y", dist.NegativeBinomial2(params["rate"] * inputs["t"], 2.0))

    def exact(rate):
        return stats.nbinom.logpmf(3, 2, 2 / (2 + rate))

    np.testing.assert_allclose(
        slopes(memoryless(body), {"y": [0, 3]}, "rate", 1.5), slope_of(exact, 1.5), rtol=1e-4
    )


def test_grad_works_without_jit_and_through_a_closure():
    def log_evidence(shift):
        def body(params, inputs):
            numpyro.sample("y", dist.Normal(shift, 1.0))

        return smcgpu.filter(KEY, memoryless(body), WALK_DATA).log_evidence

    np.testing.assert_allclose(jax.grad(log_evidence)(1.0), 3.0, rtol=1e-5)


def test_jit_and_vmap_give_the_plain_calls_run():
    def run(key, y):
        return smcgpu.filter(key, WALK, {"y": y}, particles=50, ess_threshold=1, delay=False).mean

    keys, ys = jax.random.split(KEY, 3), np.float32([[1, 2, 3], [0, np.nan, 1], [1, 0, 0]])
    plain = np.array([run(key, y) for key, y in zip(keys, ys, strict=True)])
    np.testing.assert_allclose(jax.vmap(run)(keys, ys), plain, atol=1e-5)
    np.testing.assert_allclose(jax.jit(run)(keys[0], ys[0]), plain[0], atol=1e-5)
    np.testing.assert_allclose(jax.jit(lambda: run(keys[0], ys[0]))(), plain[0], atol=1e-5)


def test_a_new_key_new_parameters_or_new_data_compiles_nothing(compilations):
    keys, as_jax = list(jax.random.split(KEY, 4)), jnp.asarray(NILE["flow"])
    gappy, scale = np.where(np.arange(100) % 7, NILE["flow"], np.nan), jnp.asarray(120.0)
    smcgpu.filter(keys[0], nile.plain, NILE, {"sd_level": 38.0, "sd_flow": 123.0}, particles=777)
    assert compilations
    compilations.clear()
    for key, flows, params in [
        (keys[1], NILE["flow"][::-1], {"sd_flow": 100, "sd_level": np.float32(20)}),
        (keys[2], gappy, {"sd_level": np.array(40.0), "sd_flow": scale}),
        (keys[3], as_jax, {"sd_level": 38.0, "sd_flow": 123.0}),
        (keys[3], NILE["flow"].astype(int).tolist(), {"sd_level": 38.0, "sd_flow": 123.0}),
    ]:
        same_model = smcgpu.Model(nile.init, nile.drift, nile.prior)
        smcgpu.filter(key, same_model, {"flow": flows}, params, particles=777)
    assert not compilations


def test_naming_a_site_as_missing_lets_later_gaps_compile_nothing(compilations):
    model = smcgpu.Model(
        lambda p: 0.0, lambda p, y, inputs: numpyro.sample("y", dist.Normal(y, 1.0))
    )
    smcgpu.filter(KEY, model, {"y": [1.0, 2.0]}, missing=["y"])
    compilations.clear()
    smcgpu.filter(KEY, model, {"y": [np.nan, 2.0]}, missing=["y"])
    assert not compilations


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the limit is stated for the CPU")
@pytest.mark.parametrize(("name", "state_bytes"), [("volatility", 4), ("ranging", 16), ("sir", 8)])
def test_memory_is_within_four_times_the_state_whatever_the_rows(name, state_bytes):
    if name == "sir" and jax.__version_info__ < (0, 12):
        pytest.skip("before JAX 0.12, XLA keeps the count samplers' intermediate arrays")
    work, size = WORKLOADS[name], 10**6
    row = smcgpu.simulate(KEY, work.model, work.params, steps=1).sites[work.observed][0]

    def run(y):
        return smcgpu.filter(
            KEY, work.model, {work.observed: y}, work.params, particles=size, delay=False
        )

    for rows in (10, 10_000):
        memory = jax.jit(run).lower(jnp.repeat(row, rows, axis=0)).compile().memory_analysis()
        assert (
            memory.temp_size_in_bytes + memory.output_size_in_bytes <= 4 * (state_bytes + 8) * size
        )


@pytest.mark.parametrize("resampler", RESAMPLERS)
def test_the_filter_exports_for_accelerators_with_no_call_to_the_host(resampler):
    work = WORKLOADS["ranging"]

    def run(y):
        return smcgpu.filter(
            KEY, work.model, {"y": y}, work.params, resampler=resampler
        ).log_evidence

    program = jax.export.export(jax.jit(run), platforms=["cuda"])(jnp.ones((5, 2))).mlir_module()
    assert "callback" not in program
    if jax.__version_info__ >= (0, 12):  # earlier versions leave the choice of platform as a branch
        assert ("stablehlo.case" in program) == (resampler == "metropolis")  # it makes a GPU wait


def test_no_global_setting_changes_and_no_heavy_library_loads():
    script = """
import sys, jax, numpyro.distributions as dist
settings = lambda: (dict(jax.config.values), dist.Normal()._validate_args)
before = settings()
import smcgpu
from smcgpu.models import nile
smcgpu.simulate(jax.random.key(0), nile.plain, steps=1)
assert settings() == before
assert not {"pandas", "matplotlib", "typer", "pydantic"} & set(sys.modules)
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr


def test_handlers_around_the_call_do_not_reach_into_the_model():
    def outer():
        result = smcgpu.filter(KEY, smcgpu.Model(lambda params: 1.0, WALK.step), WALK_DATA)
        numpyro.factor("likelihood", result.log_evidence)

    assert list(numpyro.handlers.trace(outer).get_trace()) == ["likelihood"]
