"""Paths that carry the uncertainty of parameters learnt before."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from smcgpu.inference.ending import Ending
from smcgpu.inference.jobs import progress_bar
from smcgpu.results.parameters import ChainResult
from smcgpu.results.types import Trajectories

_MOST_FILTERS = 256

# (key, params, how many paths) -> those paths
Smoother = Callable[[Array, dict[str, Any], int], Trajectories]


def over_draws(smoother: Smoother, key: Array, fitted: Any, draws: int) -> Trajectories:
    """One filter for each of some evenly spaced draws of the unknowns in `fitted`."""
    ending: Ending = fitted.ending
    params, unknowns = ending.recipe.params.fill(ending.params), getattr(fitted, "draws", {})
    if not unknowns:
        return smoother(key, params, draws)
    if isinstance(fitted, ChainResult):
        unknowns = {name: x.reshape(-1, *x.shape[2:]) for name, x in unknowns.items()}
    count = min(draws, _MOST_FILTERS)
    places = np.linspace(0, len(next(iter(unknowns.values()))), count, endpoint=False).astype(int)
    chosen, runs = {name: x[places] for name, x in unknowns.items()}, []
    with progress_bar("smooth", count, "filter") as bar:
        for number, own in enumerate(jax.random.split(key, count)):
            values = {name: x[number] for name, x in chosen.items()}
            runs.append(
                dataclasses.replace(smoother(own, params | values, -(-draws // count)), ending=None)
            )
            bar.update(1)
    return _pooled(jax.tree.map(lambda *xs: jnp.stack(xs), *runs), chosen, ending, draws)


def _pooled(
    runs: Trajectories, chosen: dict[str, Array], ending: Ending, draws: int
) -> Trajectories:
    def interleaved(x: Array) -> Array:
        return x.swapaxes(0, 1).reshape(-1, *x.shape[2:])[:draws]

    def mean(tree: Any) -> Any:
        return jax.tree.map(lambda x: x.mean(0), tree)

    def variance(means: Any, variances: Any) -> Any:
        return jax.tree.map(lambda m, v: m.var(0) + v.mean(0), means, variances)

    worst = runs.status.argmax()
    return dataclasses.replace(
        runs,
        states=jax.tree.map(interleaved, runs.states),
        sites=jax.tree.map(interleaved, runs.sites),
        draws={name: x[np.arange(draws) % len(x)] for name, x in chosen.items()},
        mean=mean(runs.mean),
        var=variance(runs.mean, runs.var),
        site_mean=mean(runs.site_mean),
        site_var=variance(runs.site_mean, runs.site_var),
        log_evidence=jnp.full((), jnp.nan),
        ess=runs.ess.mean(0),
        distinct=runs.distinct.sum(0),
        draw_count=draws,
        ending=ending,
        status=runs.status[worst],
        failed_row=runs.failed_row[worst],
        failed_site=runs.failed_site[worst],
    )
