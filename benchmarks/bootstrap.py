"""Each library set up for the same job: bootstrap filters that resample at every row.
Costs are for each particle and row.

An engine gives one or more ways to do the job, and is credited with its fastest. Each way maps a
batch of keys to log evidences, with the data and parameters as run-time arguments.
"""

import functools
import importlib.util
import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import smcgpu
from benchmarks.timing import Line, Race, Way, installed, lines, parse_sizes
from benchmarks.workloads import WORKLOADS, Workload

SIZES = ["1x1000", "1x100000", "1x1000000", "64x1000"]  # filters x particles
TARGETS: dict[str, dict[str, float | None]] = {
    "gaussian": {"smcgpu": 5, "smcgpu plain": 3},
    "count": {"smcgpu": 2, "smcgpu plain": None},
}


class Job(NamedTuple):
    workload: Workload
    series: np.ndarray
    particles: int
    filters: int


def run(race: Race, only: Collection[str]) -> Iterator[Line]:
    engines = OURS | installed(PEERS)
    names = [name for name in WORKLOADS if name in only] or WORKLOADS
    for name, (filters, particles) in itertools.product(names, parse_sizes(only, SIZES)):
        work = WORKLOADS[name]
        rows = 100 if particles * filters < 10**4 else 50 if particles < 10**6 else 20
        sites = smcgpu.simulate(jax.random.key(1), work.model, work.params, steps=rows).sites
        job = Job(work, np.asarray(sites[work.observed][0]), particles, filters)
        timings = race.run(
            {label: engine(job) for label, engine in engines.items()}, filters, first_runs=12
        )
        count = filters * particles
        yield from lines(
            f"{name} {filters}x{particles}",
            timings,
            lambda t, n=count * rows: t.seconds / n * 1e9,
            "ns",
            TARGETS[work.noise],
            count,
        )


def smcgpu_jitted(job: Job) -> list[Way]:
    """Under `jit`, keeping only the evidence, as the peers do."""
    return [_smcgpu_way(job, lambda result: result.log_evidence)]


def smcgpu_plain(job: Job) -> list[Way]:
    """The plain call, with its checks and summaries. A batch needs `jit`, and keeps every field."""
    way = _smcgpu_way(job, lambda result: result)
    return [way._replace(jitted=job.filters > 1)]


def pypomp(job: Job) -> list[Way]:
    import pypomp as pp
    from pypomp import types as pt

    work, columns = job.workload, job.series.reshape(len(job.series), -1)
    names = list(jax.eval_shape(lambda k: work.start(_Draws(k), work.params), jax.random.key(0)))

    def rinit(
        theta_: pt.ParamDict, key: pt.RNGKey, covars: pt.CovarDict, t0: pt.InitialTimeFloat
    ) -> Any:
        return work.start(_Draws(key), theta_)

    def rproc(
        X_: pt.StateDict,  # noqa: N803
        theta_: pt.ParamDict,
        key: pt.RNGKey,
        covars: pt.CovarDict,
        t: pt.TimeFloat,
        dt: pt.StepSizeFloat,
    ) -> Any:
        return work.move(_Draws(key, jnp.shape(X_[names[0]])), theta_, X_, t)

    def dmeas(
        Y_: pt.ObservationDict,  # noqa: N803
        X_: pt.StateDict,  # noqa: N803
        theta_: pt.ParamDict,
        covars: pt.CovarDict,
        t: pt.TimeFloat,
    ) -> Any:
        return work.score(theta_, X_, [Y_[name] for name in table])

    table = pd.DataFrame(columns, index=np.arange(1.0, len(columns) + 1)).add_prefix("y")
    theta = pp.PompParameters({name: float(value) for name, value in work.params.items()})
    model = pp.Pomp(table, theta, names, 0.0, rinit, pp.vectorized(rproc), dmeas=dmeas, nstep=1)
    values = jnp.array([float(work.params[name]) for name in model.canonical_param_names])

    def run(together: int, keys: jax.Array, struct: Any, values: jax.Array) -> jax.Array:
        thetas = jnp.tile(values, (together, 1))
        found = pp.functional.pfilter(struct, thetas, job.particles, keys.reshape(together, -1))
        return found["logLik"]

    arguments = (model.to_struct(), values)
    return [Way(functools.partial(run, together), arguments) for together in {1, job.filters}]


def cuthbert(job: Job) -> list[Way]:
    from cuthbert import filter as run_filter
    from cuthbert.smc.particle_filter import build_filter
    from cuthbertlib.resampling import systematic

    work = job.workload

    def one(key: jax.Array, series: jax.Array, params: Any) -> jax.Array:
        method = build_filter(
            lambda key: jax.tree.map(jnp.float32, work.start(_Draws(key), params)),
            lambda key, x, row: work.move(_Draws(key), params, x, row[0]),
            lambda before, x, row: work.score(params, x, list(row[1].ravel())),
            job.particles,
            systematic.resampling,
        )
        first_key, key = jax.random.split(key)
        rows = (jnp.arange(len(series), dtype=float), series)
        states = run_filter(method, rows, method.init_prepare(key=first_key), key=key)
        return states.log_normalizing_constant[-1]

    def in_turn(keys: jax.Array, *arguments: Any) -> jax.Array:
        return jax.lax.map(lambda key: one(key, *arguments), keys)

    arguments = jax.tree.map(jnp.float32, (job.series, work.params))
    # On a GPU, one filter after another is never the faster way.
    ways = [_batched(one, job)] + [in_turn] * (job.filters > 1 and jax.default_backend() == "cpu")
    return [Way(way, arguments) for way in ways]


OURS = {"smcgpu": smcgpu_jitted, "smcgpu plain": smcgpu_plain}
PEERS = {"pypomp": pypomp, "cuthbert": cuthbert}


def _smcgpu_way(job: Job, keep: Callable[[smcgpu.FilterResult], Any]) -> Way:
    def one(key: jax.Array, data: Any, params: Any) -> Any:
        model, size = job.workload.model, job.particles
        return keep(
            smcgpu.filter(key, model, data, params, particles=size, ess_threshold=1, delay=False)
        )

    return Way(_batched(one, job), ({job.workload.observed: job.series}, job.workload.params))


def _batched(one: Callable[..., Any], job: Job) -> Callable[..., Any]:
    return one if job.filters == 1 else jax.vmap(one, in_axes=(0, None, None))


class _Draws:
    """The peers' random numbers: JAX's normals, and pypomp's fast samplers if it is installed."""

    def __init__(self, key: jax.Array, shape: tuple[int, ...] = ()) -> None:
        self.keys = (jax.random.fold_in(key, i) for i in itertools.count())
        self.shape = shape

    def normal(self, loc: Any, scale: Any) -> jax.Array:
        return loc + scale * jax.random.normal(next(self.keys), self.shape)

    def binomial(self, n: Any, p: Any) -> jax.Array:
        return self._draw("binomial", n, p)

    def poisson(self, rate: Any) -> jax.Array:
        return self._draw("poisson", rate)

    def gamma(self, concentration: Any) -> jax.Array:
        return self._draw("gamma", concentration)

    def _draw(self, family: str, *parameters: Any) -> jax.Array:
        if importlib.util.find_spec("pypomp"):
            sampler = getattr(importlib.import_module("pypomp.random"), f"fast_{family}")
        else:
            sampler = getattr(jax.random, family)
        full = [jnp.broadcast_to(jnp.float32(each), self.shape) for each in parameters]
        return sampler(next(self.keys), *full).astype(jnp.float32)
