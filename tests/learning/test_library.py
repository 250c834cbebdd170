"""The library's models for learning parameters."""

import jax
import numpy as np
import pytest
from scipy import stats

import smcgpu
from benchmarks import grid
from smcgpu.models import epidemic, learned_dynamics, lorenz, volatility
from tests.branching.test_library import assert_same_mean
from tests.support import KEY, kalman, replicates


def test_smc2_recovers_the_lorenz_forcing():
    y = smcgpu.simulate(KEY, lorenz.model, lorenz.PARAMS, steps=7).sites["y"][0]
    options = {"particles": 256, "max_particles": 256, "param_particles": 200, "delay": False}
    forcing = smcgpu.smc2(KEY, lorenz.model, {"y": y}, **options).draws["forcing"]
    assert abs(forcing.mean() - 4.8801) < 4 * forcing.std() < 0.6


def test_the_epidemic_agrees_with_a_plain_simulation():
    inputs, reports = {"days": [1.0, 2.6, 0.4], "school": [0.0, 1.0, 1.0]}, [7, 35, 8]
    rng, size = np.random.default_rng(0), 100_000
    s, i, weights = np.full(size, 9980), np.full(size, 20), np.ones(size)
    for days, school, count in zip(*inputs.values(), reports, strict=True):
        ticks, before = int(np.ceil(4 * days)), s
        for _ in range(ticks):
            exposure = rng.gamma(days / ticks / 0.01, 0.01, size)
            infected = rng.binomial(s, -np.expm1(-0.5 * np.exp(0.3 * school) * i * exposure / 1e4))
            s, i = s - infected, i + infected - rng.binomial(i, -np.expm1(-0.25 * days / ticks))
        weights *= stats.nbinom.pmf(count, 20, 20 / (20 + 0.6 * (before - s)))
    runs = replicates(epidemic.model, {"reports": reports}, epidemic.PARAMS, inputs=inputs, runs=12)
    assert_same_mean(np.exp(runs.log_evidence), weights)


def test_a_network_learns_dynamics_as_well_as_the_true_ones_fit():
    rng, x = np.random.default_rng(0), np.zeros(151)
    for row in range(150):
        x[row + 1] = rng.normal(0.9 * x[row], 0.5)
    y, one = rng.normal(x[1:], 0.5), np.ones((1, 1))
    truth = kalman(y[:, None], 0.9 * one, one / 4, one, one / 4, np.zeros(1), one)[0]
    start = {"network": learned_dynamics.network()}
    result = smcgpu.fit(
        KEY, learned_dynamics.model, {"y": y}, learned_dynamics.PARAMS, start=start, particles=200
    )
    assert result.algorithm == "gradient"
    assert result.trace[0, 0] < truth - 20
    assert result.log_evidence > truth - 4.5 * result.standard_error


def test_volatilitys_level_has_the_posterior_that_a_grid_gives():
    y, fixed, levels = grid.returns(40), {"rho": 0.9, "sigma": 0.3}, np.linspace(-5, 3, 81)
    logs = [grid.forward(y, mu, **fixed, points=200)[0] for mu in levels]
    masses = np.exp(logs) * stats.norm.pdf(levels, 0, 2)
    result = smcgpu.pmmh(KEY, volatility.model, {"y": y}, fixed, particles=64)
    draws = np.asarray(result.draws["mu"])
    error = draws.std() / result.ess["mu"] ** 0.5
    assert abs(draws.mean() - masses @ levels / masses.sum()) < 4.5 * error


@pytest.mark.parametrize("method", [smcgpu.pmmh, smcgpu.smc2])
def test_memory_is_that_of_the_filters_in_flight(method):
    def peak(rows, **options):
        def run(key, y):
            return method(key, volatility.model, {"y": y}, particles=4096, **options).draws

        memory = jax.jit(run).lower(KEY, np.zeros(rows, np.float32)).compile().memory_analysis()
        return memory.temp_size_in_bytes / (16 * 4096)

    options = {"chains": 16, "draws": 300} if method is smcgpu.pmmh else {"param_particles": 16}
    copies = 1 if method is smcgpu.pmmh else 3  # SMC² holds the old, the resampled and the proposed
    assert peak(2000, **options) < copies * 4 * (4 + 8)
