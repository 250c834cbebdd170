"""Each row's data beside what the earlier rows predicted of it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from smcgpu.compiler.evaluation import Observation
from smcgpu.compiler.particle import Given, Row
from smcgpu.compiler.plan import Plan
from smcgpu.compiler.planning import simulation_plan
from smcgpu.compiler.program import Program
from smcgpu.compiler.vectorised import stacked
from smcgpu.errors import ModelError
from smcgpu.inference.population import Population
from smcgpu.inference.simulation import released, simulating
from smcgpu.inference.summaries import summarise
from smcgpu.kernels import random
from smcgpu.kernels.random import Counter
from smcgpu.kernels.weights import Weights
from smcgpu.results.predictions import Predictions

_LEVELS = (0.05, 0.95)


class Predictor:
    """Each particle simulates the coming row once."""

    def __init__(
        self, plan: Plan, size: int, levels: tuple[float, ...], given: Given, rows: Row
    ) -> None:
        if not rows.data:
            raise ModelError(
                "predict=True checks the sites that are named in data, which has none."
            )
        code = simulating(simulation_plan(plan.stages), frozenset(rows.data), given, rows, True)
        self.plan, self.program, self.levels = plan, Program(code, size, given), levels or _LEVELS

    def __call__(self, before: Population, row: Row, counter: Counter) -> Predictions:
        program, weights = self.program, before.weights.spread(self.program.size)
        particles = released(program, self.plan, before.particles, counter.fork("state"))
        unweighted = jnp.zeros(program.size)
        sites = program.advance(particles, unweighted, counter, row._replace(data={})).sites
        sites = {name: site._replace(draw=site.mean) for name, site in sites.items()}
        ranks = {
            name: _rank(weights, stacked(sites[name].mean, program.size), seen, counter.fork(name))
            for name, seen in row.data.items()
        }
        mean, var, quantiles = summarise(weights, sites, self.levels)
        return Predictions(mean=mean, var=var, quantiles=quantiles, ranks=ranks)


def _rank(weights: Weights, draws: Array, seen: Observation, counter: Counter) -> Any:
    """The share of the weight below the data. A tie is split at random, to keep it uniform."""
    below, up_to, made = jax.tree.map(
        lambda flags: weights.moments(flags)[0],
        (draws < seen.value, draws <= seen.value, draws == draws),
    )
    rank = (below + (up_to - below) * random.uniform(counter.fork("tie"), below.shape)) / made
    return rank if seen.present is None else jnp.where(seen.present, rank, jnp.nan)
