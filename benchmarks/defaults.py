"""Plain calls with default options, beside the same calls restricted to this machine's CPU."""

import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

import smcgpu
from benchmarks import grid, library
from benchmarks.timing import Line, Race, Way, lines
from smcgpu.models import nile, volatility

_MAX_SLOWDOWN = 1.2
_ROW_COUNT = 200
_NILE_SDS = {"sd_level": 38.0, "sd_flow": 123.0}


def define_logistic_regression(design: Array, labels: Array) -> None:
    weights = numpyro.sample("weights", dist.Normal(np.zeros(design.shape[1]), 2.5))
    numpyro.sample("labels", dist.Bernoulli(logits=design @ weights), obs=labels)


def build_calls() -> dict[str, Callable[[Array], Any]]:
    """Return calls that map a key to an estimate, which is the same on any device."""
    returns, flows = {"y": grid.returns(_ROW_COUNT)}, library.example("nile").table.observed
    rng, fixed = np.random.default_rng(0), volatility.PARAMS
    design = rng.normal(size=(_ROW_COUNT, 12))
    labels = design.sum(1) + rng.logistic(size=_ROW_COUNT) > 0

    def filter_returns(particle_count: int, key: Array) -> Any:
        return smcgpu.filter(key, volatility.model, returns, fixed, particles=particle_count)

    def stream_returns(key: Array) -> float:
        stream = smcgpu.Stream(key, volatility.model, fixed)
        for value in returns["y"]:
            stream.update({"y": value})
        return stream.log_evidence

    def get_mean(draws: Any) -> float:
        return float(np.mean(np.asarray(draws["mu"])))

    return {
        **{f"filter_1e{n}": functools.partial(filter_returns, 10**n) for n in (3, 4, 5, 6)},
        "exact_filter": lambda key: smcgpu.filter(key, nile.plain, flows, _NILE_SDS),
        "exact_smooth": lambda key: smcgpu.smooth(key, nile.plain, flows, _NILE_SDS),
        "exact_fit": lambda key: smcgpu.fit(key, nile.plain, flows, start=_NILE_SDS).params[
            "sd_flow"
        ],
        "moves": lambda key: smcgpu.filter(key, nile.plain, flows),
        "smooth": lambda key: smcgpu.smooth(key, volatility.model, returns, fixed),
        "stream": stream_returns,
        "infer": lambda key: smcgpu.infer(key, define_logistic_regression, (design, labels)),
        "fit": lambda key: smcgpu.fit(key, volatility.model, returns, start=fixed).params["mu"],
        "pmmh": lambda key: get_mean(smcgpu.pmmh(key, volatility.model, returns).draws),
        "smc2": lambda key: get_mean(smcgpu.smc2(key, volatility.model, returns).draws),
    }


def run(race: Race, only: Collection[str]) -> Iterator[Line]:
    for name, call in build_calls().items():
        if only and name not in only:
            continue
        way = Way(call, (), jitted=False, on_device=False)
        engines = {"smcgpu": [way], "CPU only": [way._replace(device=jax.devices("cpu")[0])]}
        yield from lines(
            name,
            race.run(engines),
            lambda timing: 1e3 * timing.seconds,
            "ms",
            {"smcgpu": 1 / _MAX_SLOWDOWN},
            1,
        )
