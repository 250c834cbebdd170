"""The parameter methods on stochastic volatility, whose three unknowns are all to be found."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.scipy import stats
from numpyro.diagnostics import effective_sample_size
from scipy import optimize

import smcgpu
from benchmarks import elsewhere, grid
from benchmarks.timing import Line, Race, Timing, Way, installed, lines
from smcgpu.models import volatility

_PARTICLES, _CHAINS, _DRAWS, _FILTERS = 128, 4, 1500, 500
_NAMES = ["mu", "logit_rho", "log_sigma"]
_START = np.array([0.0, 0.0, -0.5])
_NEAR = 0.1  # of the largest log likelihood, which the median search has to come
_plain = functools.partial(Way, jitted=False, on_device=False)


def pmmh(race: Race, only: Any) -> Iterator[Line]:
    """Peers are given a start in the posterior and its covariance. smcgpu finds both."""
    y = grid.returns(200)
    engines = {"smcgpu": [_plain(_chains, (y,))]}
    posterior = np.asarray(_chains(jax.random.key(0), y))
    covariance = np.cov(posterior.reshape(-1, len(_NAMES)).T) * 2.38**2 / len(_NAMES)
    if installed({"pypomp": None}):
        engines["pypomp"] = [_pypomp_chains(y, posterior[:, -1], covariance)]
    tuned = {"start": posterior[0, -1].tolist(), "covariance": covariance.tolist()}
    timings = race.run(engines) | elsewhere.run(
        "particles", method="pmmh", runs=2, y=y.tolist(), size=_PARTICLES, draws=_DRAWS, **tuned
    )
    draws = {n: np.reshape(t.evidences, (-1, _DRAWS, len(_NAMES))) for n, t in timings.items()}
    for name, timing in timings.items():
        runs = len(draws[name]) / (1 if name == "particles" else _CHAINS)
        effective = effective_sample_size(draws[name]).min() / runs
        timings[name] = timing._replace(seconds=float(timing.seconds / effective))
    for line in lines("pmmh", timings, _milliseconds, "ms a draw", {"smcgpu": 4}, _PARTICLES):
        own, ours = draws[line.engine], draws["smcgpu"]
        error = np.sqrt(sum(x.var((0, 1)) / effective_sample_size(x) for x in (own, ours)))
        gaps = abs(own.mean((0, 1)) - ours.mean((0, 1)))
        yield line._replace(log_evidence=np.nan, agrees=bool((gaps < 6 * error).all()))


def smc2(race: Race, only: Any) -> Iterator[Line]:
    """A run's effective draws are the posterior's variance over the squared error of its mean."""
    y = grid.returns(100)
    posterior = np.asarray(_chains(jax.random.key(0), y, 25_000)).reshape(-1, len(_NAMES))
    job = {"y": y.tolist(), "size": _PARTICLES, "filters": _FILTERS, "runs": 8}
    timings = race.run({"smcgpu": [_plain(_nested, (y,))]}, runs=30)
    timings |= elsewhere.run("particles", method="smc2", **job)
    for moves in (1, 4):
        found = elsewhere.run("smcx", moves=moves, **job)
        timings |= {f"{name} {moves}": timing for name, timing in found.items()}

    def errors(timing: Timing) -> np.ndarray:
        return (np.reshape(timing.evidences, (-1, 3)) - posterior.mean(0)) / posterior.std(0)

    def cost(timing: Timing) -> float:
        return _milliseconds(timing) * float(np.square(errors(timing)).mean())

    for line in lines("smc2", timings, cost, "ms a draw", {"smcgpu": 4}, _PARTICLES):
        own = errors(timings[line.engine])
        agrees = (abs(own.mean(0)) < 6 * own.std(0) / len(own) ** 0.5 + 0.05).all()
        yield line._replace(log_evidence=np.nan, agrees=bool(agrees))


def if2(race: Race, only: Any) -> Iterator[Line]:
    """Each engine is credited with its quickest setting that comes near the maximum."""
    y = grid.returns(500)

    def log_likelihood(position: Any) -> float:
        return grid.forward(y, **_natural(position), points=200)[0]

    truth = optimize.minimize(lambda x: -log_likelihood(x), [-1, 3, -2], method="Nelder-Mead")
    searches = {"smcgpu": _search} | installed({"pypomp": _pypomp_search})
    best: dict[str, Timing] = {}
    for size, steps in ((250, 25), (250, 50), (1000, 25), (1000, 50), (1000, 100), (4000, 100)):
        ways = {n: [way(y, size, steps)] for n, way in searches.items() if n not in best}
        for name, timing in race.run(ways, runs=9).items():
            found = list(map(log_likelihood, np.reshape(timing.evidences, (-1, 3))[:15]))
            if np.median(found) > -truth.fun - _NEAR:
                best[name] = timing._replace(evidences=found)
    timings = {name: best.get(name, Timing(math.inf, 0, None, [np.nan])) for name in searches}
    for line in lines("if2", timings, _milliseconds, "ms", {"smcgpu": 4}, 1):
        yield line._replace(agrees="smcgpu" in best)


def _milliseconds(timing: Timing) -> float:
    return 1e3 * timing.seconds


def _natural(position: Any) -> dict[str, Any]:
    return {"mu": position[0], "rho": jax.nn.sigmoid(position[1]), "sigma": jnp.exp(position[2])}


def _position(values: Any) -> jax.Array:
    columns = values["mu"], jax.scipy.special.logit(values["rho"]), jnp.log(values["sigma"])
    return jnp.stack(columns, -1)


def _chains(key: jax.Array, y: Any, draws: int = _DRAWS) -> jax.Array:
    sizes = {"particles": _PARTICLES, "chains": _CHAINS, "draws": draws}
    return _position(smcgpu.pmmh(key, volatility.model, {"y": y}, **sizes).draws)


def _nested(key: jax.Array, y: Any) -> jax.Array:
    sizes = {"particles": _PARTICLES, "param_particles": _FILTERS}
    return _position(smcgpu.smc2(key, volatility.model, {"y": y}, **sizes).draws).mean(0)


def _search(y: np.ndarray, size: int, steps: int) -> Way:
    options = {"start": _natural(_START), "particles": size, "iterations": steps}
    return _plain(
        lambda key: _position(smcgpu.fit(key, volatility.model, {"y": y}, **options).params), ()
    )


def _pypomp_chains(y: np.ndarray, starts: np.ndarray, covariance: np.ndarray) -> Way:
    from pypomp import functional, proposals

    struct, order = _pypomp(y)

    def run(key: jax.Array) -> jax.Array:
        proposal, keys = proposals.MVNRWFull(covariance, _NAMES), jax.random.split(key, _CHAINS)
        first = jnp.asarray(starts[:, order])
        found = functional.pmcmc(struct, first, proposal, _PARTICLES, _DRAWS, keys)
        return found[2][:, 1:, np.argsort(order)]

    return _plain(run, ())


def _pypomp_search(y: np.ndarray, size: int, steps: int) -> Way:
    """Its perturbations cool as smcgpu's do, and the last quarter of its trace is averaged too."""
    import pypomp as pp

    struct, order = _pypomp(y)
    cooled = pp.RWSigma({_NAMES[i]: 0.02 for i in order}).geometric_cooling(0.01 ** (50 / steps))

    def run(key: jax.Array) -> jax.Array:
        first = jnp.asarray(_START[None, order], float)
        trace = pp.functional.mif(struct, first, size, steps, cooled, key[None], 0.5)[1]
        return trace[0, -steps // 4 :].mean(0)[np.argsort(order)]

    return _plain(run, ())


def _pypomp(y: np.ndarray) -> tuple[Any, np.ndarray]:
    """Its model, and the place in `_NAMES` of each of its parameters."""
    import pypomp as pp
    from pypomp import types as pt

    def natural(theta: Any) -> Any:
        return _natural([theta[name] for name in _NAMES]).values()

    def rinit(
        theta_: pt.ParamDict, key: pt.RNGKey, covars: pt.CovarDict, t0: pt.InitialTimeFloat
    ) -> Any:
        mu, rho, sigma = natural(theta_)
        return {"x": mu + sigma / jnp.sqrt(1 - rho**2) * jax.random.normal(key)}

    def rproc(
        X_: pt.StateDict,  # noqa: N803
        theta_: pt.ParamDict,
        key: pt.RNGKey,
        covars: pt.CovarDict,
        t: pt.TimeFloat,
        dt: pt.StepSizeFloat,
    ) -> Any:
        (mu, rho, sigma), x = natural(theta_), X_["x"]
        return {"x": mu + rho * (x - mu) + sigma * jax.random.normal(key, x.shape)}

    def dmeas(
        Y_: pt.ObservationDict,  # noqa: N803
        X_: pt.StateDict,  # noqa: N803
        theta_: pt.ParamDict,
        covars: pt.CovarDict,
        t: pt.TimeFloat,
    ) -> Any:
        return stats.norm.logpdf(Y_["y"], 0.0, jnp.exp(X_["x"] / 2))

    def dprior(theta_: pt.ParamDict) -> Any:
        mu, rho, sigma = natural(theta_)  # each density is that of the coordinate
        return -(mu**2) / 8 + 9 * jnp.log(rho) + jnp.log1p(-rho) + 2 * jnp.log(sigma) - 4 * sigma

    table = pd.DataFrame({"y": y}, index=np.arange(1.0, len(y) + 1))
    theta = pp.PompParameters(dict.fromkeys(_NAMES, 0.0))
    model = pp.Pomp(
        table, theta, ["x"], 0.0, rinit, pp.vectorized(rproc), dmeas=dmeas, dprior=dprior, nstep=1
    )
    return model.to_struct(), np.array(list(map(_NAMES.index, model.canonical_param_names)))
