"""Each model twice: as a NumPyro program, and as the scalar columns that the peers run fastest."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy import stats

import smcgpu
from smcgpu.models import sir, volatility

Columns = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Workload:
    """`start(draw, p)`, `move(draw, p, x, t)` and `score(p, x, y)` are the peers' version."""

    noise: str  # "gaussian" or "count", which sets the target
    model: smcgpu.Model
    params: dict[str, float]
    observed: str
    start: Callable[[Any, Columns], Columns]
    move: Callable[[Any, Columns, Columns, Any], Columns]
    score: Callable[[Columns, Columns, list[Any]], Any]


VOLATILITY = Workload(
    "gaussian",
    volatility.model,
    volatility.PARAMS,
    "y",
    lambda draw, p: {"x": draw.normal(p["mu"], p["sigma"] / jnp.sqrt(1 - p["rho"] ** 2))},
    lambda draw, p, x, t: {"x": draw.normal(p["mu"] + p["rho"] * (x["x"] - p["mu"]), p["sigma"])},
    lambda p, x, y: stats.norm.logpdf(y[0], 0.0, jnp.exp(x["x"] / 2)),
)


def _grown(x: Any, t: Any) -> Any:
    return x / 2 + 25 * x / (1 + x**2) + 8 * jnp.cos(1.2 * t)


def _growth_step(p: Columns, x: Any, inputs: Columns) -> Any:
    x = numpyro.sample("x", dist.Normal(_grown(x, inputs["t"]), p["sd_state"]))
    numpyro.sample("y", dist.Normal(x**2 / 20, p["sd_reading"]))
    return x


# Gordon, Salmond and Smith's (1993) nonlinear growth model.
GROWTH = Workload(
    "gaussian",
    smcgpu.Model(lambda p: numpyro.sample("first", dist.Normal(0.0, 2.0)), _growth_step),
    {"sd_state": 3.16, "sd_reading": 1.0},
    "y",
    lambda draw, p: {"x": draw.normal(0.0, 2.0)},
    lambda draw, p, x, t: {"x": draw.normal(_grown(x["x"], t), p["sd_state"])},
    lambda p, x, y: stats.norm.logpdf(y[0], x["x"] ** 2 / 20, p["sd_reading"]),
)

_CONSTANT_VELOCITY = np.eye(4) + np.eye(4, k=2)
_FIRST_FIX = np.array([20.0, 30.0, 0.5, -0.2])
_BEACONS = np.array([[0.0, 0.0], [100.0, 0.0]])


def _ranging_step(p: Columns, x: Any, inputs: Columns) -> Any:
    x = numpyro.sample("x", dist.Normal(_CONSTANT_VELOCITY @ x, p["sd_state"]).to_event(1))
    ranges = jnp.linalg.norm(x[:2] - _BEACONS, axis=-1)
    numpyro.sample("y", dist.Normal(ranges, p["sd_range"]).to_event(1))
    return x


# A target in the plane, ranged from two beacons: a vector state and a matrix product.
RANGING = Workload(
    "gaussian",
    smcgpu.Model(lambda p: numpyro.sample("first", dist.Normal(_FIRST_FIX, 0.5)), _ranging_step),
    {"sd_state": 0.1, "sd_range": 2.0},
    "y",
    lambda draw, p: {n: draw.normal(at, 0.5) for n, at in zip("xyuv", _FIRST_FIX, strict=True)},
    lambda draw, p, x, t: {
        "x": draw.normal(x["x"] + x["u"], p["sd_state"]),
        "y": draw.normal(x["y"] + x["v"], p["sd_state"]),
        "u": draw.normal(x["u"], p["sd_state"]),
        "v": draw.normal(x["v"], p["sd_state"]),
    },
    lambda p, x, y: sum(
        stats.norm.logpdf(seen, jnp.sqrt((x["x"] - a) ** 2 + (x["y"] - b) ** 2), p["sd_range"])
        for seen, (a, b) in zip(y, _BEACONS, strict=True)
    ),
)


def _sir_move(draw: Any, p: Columns, x: Columns, t: Any) -> Columns:
    new = draw.binomial(x["s"], -jnp.expm1(-p["contact"] * x["i"] / p["population"]))
    return {"s": x["s"] - new, "i": x["i"] + new - draw.binomial(x["i"], p["recovery"]), "new": new}


SIR = Workload(
    "count",
    sir.model,
    sir.PARAMS,
    "reports",
    lambda draw, p: {"s": p["population"] - p["infected"], "i": p["infected"], "new": 0.0},
    _sir_move,
    lambda p, x, y: stats.poisson.logpmf(y[0], p["reporting"] * x["new"] + 0.1),
)


def _colony_step(p: Columns, n: Any, inputs: Columns) -> Any:
    weather = numpyro.sample("weather", dist.Gamma(p["steadiness"], p["steadiness"]))
    births = numpyro.sample("births", dist.Poisson(weather * p["fertility"] * n / (1 + n / 200)))
    n = numpyro.sample("survivors", dist.Binomial(n, p["survival"])) + births
    numpyro.sample("y", dist.Poisson(0.3 * n + 0.1))
    return n


def _colony_move(draw: Any, p: Columns, x: Columns, t: Any) -> Columns:
    weather = draw.gamma(p["steadiness"]) / p["steadiness"]
    births = draw.poisson(weather * p["fertility"] * x["n"] / (1 + x["n"] / 200))
    return {"n": draw.binomial(x["n"], p["survival"]) + births}


# A breeding colony: a gamma, a Poisson and a binomial draw in each row.
COLONY = Workload(
    "count",
    smcgpu.Model(lambda p: 100, _colony_step),
    {"steadiness": 8.0, "fertility": 0.6, "survival": 0.7},
    "y",
    lambda draw, p: {"n": 100.0},
    _colony_move,
    lambda p, x, y: stats.poisson.logpmf(y[0], 0.3 * x["n"] + 0.1),
)


def _lorenz_step(p: Columns, x: Any, inputs: Columns) -> Any:
    slope = jnp.roll(x, 1) * (jnp.roll(x, -1) - jnp.roll(x, 2)) - x + p["forcing"]
    x = numpyro.sample("x", dist.Normal(x + 0.02 * slope, p["sd_state"]).to_event(1))
    numpyro.sample("y", dist.Normal(x[:4], 1.0).to_event(1))
    return x


def _lorenz_move(draw: Any, p: Columns, columns: Columns, t: Any) -> Columns:
    x = [columns[f"x{n}"] for n in range(8)]
    slopes = [x[n - 1] * (x[n - 7] - x[n - 2]) - x[n] + p["forcing"] for n in range(8)]
    return {f"x{n}": draw.normal(x[n] + 0.02 * slopes[n], p["sd_state"]) for n in range(8)}


# Lorenz '96 by Euler steps: eight cyclic states, four of them observed.
LORENZ = Workload(
    "gaussian",
    smcgpu.Model(lambda p: numpyro.sample("first", dist.Normal(jnp.ones(8), 0.3)), _lorenz_step),
    {"forcing": 4.88, "sd_state": 0.1},
    "y",
    lambda draw, p: {f"x{n}": draw.normal(1.0, 0.3) for n in range(8)},
    _lorenz_move,
    lambda p, x, y: sum(stats.norm.logpdf(seen, x[f"x{n}"], 1.0) for n, seen in enumerate(y)),
)


def _pendulum_step(p: Columns, x: Columns, inputs: Columns) -> Columns:
    speed = numpyro.sample(
        "speed", dist.Normal(x["speed"] - 0.5 * jnp.sin(x["angle"]), p["sd_push"])
    )
    angle = x["angle"] + 0.05 * speed
    numpyro.sample("y", dist.StudentT(4.0, jnp.sin(angle), p["scale"]))
    return {"angle": angle, "speed": speed}


def _pendulum_move(draw: Any, p: Columns, x: Columns, t: Any) -> Columns:
    speed = draw.normal(x["speed"] - 0.5 * jnp.sin(x["angle"]), p["sd_push"])
    return {"angle": x["angle"] + 0.05 * speed, "speed": speed}


# A pendulum pushed at random, and read with heavy-tailed errors.
PENDULUM = Workload(
    "gaussian",
    smcgpu.Model(
        lambda p: {"angle": numpyro.sample("first", dist.Normal(1.0, 0.2)), "speed": 0.0},
        _pendulum_step,
    ),
    {"sd_push": 0.1, "scale": 0.3},
    "y",
    lambda draw, p: {"angle": draw.normal(1.0, 0.2), "speed": 0.0},
    _pendulum_move,
    lambda p, x, y: stats.t.logpdf(y[0], 4.0, jnp.sin(x["angle"]), p["scale"]),
)

WORKLOADS = {
    "volatility": VOLATILITY,
    "growth": GROWTH,
    "ranging": RANGING,
    "lorenz": LORENZ,
    "pendulum": PENDULUM,
    "sir": SIR,
    "colony": COLONY,
}
