"""Simulation-based calibration (Talts et al. 2018). It is slow: run it with `pytest -m slow`."""

import jax
import numpy as np
import pytest
from scipy import stats

import smcgpu
from smcgpu.models import nile
from tests.support import KEY, UNLIKELY

RUNS, KEPT = 300, 19
CHAIN = {"chains": 1, "warmup": 300, "draws": 60 * KEPT}
SAMPLERS = {
    "pmmh": CHAIN | {"particles": 64},
    "particle_gibbs": CHAIN | {"particles": 8},
    "smc2": {"particles": 64, "max_particles": 64, "param_particles": 20 * KEPT},
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("delay", [True, False])
@pytest.mark.parametrize("name", SAMPLERS)
def test_the_true_values_rank_uniformly_among_the_draws(name, delay):
    worlds, ranks = smcgpu.simulate(KEY, nile.plain, steps=8, draws=RUNS), []
    for run, key in enumerate(jax.random.split(jax.random.key(1), RUNS)):
        data = {"flow": worlds.sites["flow"][run]}
        draws = getattr(smcgpu, name)(key, nile.plain, data, delay=delay, **SAMPLERS[name]).draws
        thinned = {site: np.reshape(x, (KEPT, -1))[:, -1] for site, x in draws.items()}
        ranks.append([(x < worlds.draws[site][run]).sum() for site, x in thinned.items()])
    for each in np.transpose(ranks):
        assert stats.chisquare(np.bincount(each // 2, minlength=10)).pvalue > UNLIKELY
