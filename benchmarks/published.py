"""Three published models on their real data, against pypomp's own versions of them.

The data, the covariates and the published estimates come from pypomp's package. Both engines run
bootstrap filters that resample at every row. The cost is seconds for all filters.
"""

import functools
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array, lax
from jax.scipy.stats import norm

import smcgpu
from benchmarks.timing import Line, Race, Way, installed, lines, parse_sizes

Values = dict[str, Any]

_SIZES = ["1x1000", "1x5000"]
_MIN_LIKELIHOOD = 1e-18  # both papers bound each observation's likelihood from below
_MONTH, _CHOLERA_SUBSTEPS = 1 / 12, 20
_DAY, _MEASLES_SUBSTEPS = 1 / 365.25, 7
_MEASLES_DEATH_RATE = 0.02
_SCHOOL_TERMS = [(7, 100), (115, 199), (252, 300), (308, 356)]  # days of the year
_TERM_FRACTION, _SCHOOL_ENTRY_DAY = 0.7589, 251


class Case(NamedTuple):
    model: smcgpu.Model
    data: Values
    params: Values
    inputs: Values
    peer_model: Any


def init_cholera(params: Values) -> Values:
    counts = params["population"] * params["fractions"] / params["fractions"].sum()
    return {"s": counts[0], "i": counts[1], "y": counts[2], "r": counts[3:], "is_invalid": False}


def step_cholera(params: Values, state: Values, inputs: Values) -> Values:
    """King, Ionides, Pascual and Bouma (2008), "Inapparent infections and cholera dynamics"."""
    dt, mortality = _MONTH / _CHOLERA_SUBSTEPS, params["delta"]
    waning_rate, severe_fraction = 3 * params["epsilon"], params["c"]

    def advance_substep(carry: tuple[Values, Array], covariates: Values) -> Any:
        (state, deaths), population = carry, covariates["pop"]
        s, i, y, r = state["s"], state["i"], state["y"], state["r"]
        trend = params["beta_trend"] * covariates["trend"]
        mean_transmission = jnp.exp(trend + covariates["season"] @ params["bs"])
        transmission = numpyro.sample(
            "transmission", dist.Normal(mean_transmission, params["sigma"] / dt**0.5)
        )
        reservoir = jnp.exp(covariates["season"] @ params["omegas"])
        infections = s * (reservoir + transmission * (i / population) ** params["alpha"])
        births = covariates["dpopdt"] + mortality * population
        flows = jnp.append(params["gamma"] * i, waning_rate * r)
        rates = {
            "s": births + flows[-1] + params["rho"] * y - infections,
            "i": severe_fraction * infections - params["m"] * i - flows[0],
            "y": (1 - severe_fraction) * infections - params["rho"] * y,
            "r": flows[:-1] - flows[1:],
        }
        counts = {k: state[k] + (rate - mortality * state[k]) * dt for k, rate in rates.items()}
        is_negative = (jnp.hstack(list(counts.values())) < 0).any()
        counts = {name: jnp.maximum(count, 0.0) for name, count in counts.items()}
        state = counts | {"is_invalid": state["is_invalid"] | is_negative}
        return (state, deaths + params["m"] * i * dt), None

    covariates = {name: inputs[name] for name in ("pop", "dpopdt", "trend", "season")}
    (state, deaths), _ = lax.scan(advance_substep, (state, 0.0), covariates)
    log_density = norm.logpdf(inputs["deaths"], deaths, params["tau"] * deaths + _MIN_LIKELIHOOD)
    log_density = jnp.where(state["is_invalid"], -jnp.inf, log_density)
    numpyro.factor("deaths", jnp.logaddexp(log_density, np.log(_MIN_LIKELIHOOD).item()))
    return state


def init_measles(params: Values) -> Values:
    counts = jnp.round(params["population"] * params["fractions"] / params["fractions"].sum())
    return dict(zip("sei", counts[:3].astype(int), strict=True))


def sample_exits(name: str, count: Array, rate: Array) -> tuple[Array, Array]:
    """Return how many of `count` leave in a day, and how many of them progress rather than die."""
    total_rate = rate + _MEASLES_DEATH_RATE
    exits = numpyro.sample(f"{name} exits", dist.Binomial(count, -jnp.expm1(-total_rate * _DAY)))
    deaths = numpyro.sample(
        f"{name} deaths", dist.Binomial(exits, _MEASLES_DEATH_RATE / total_rate)
    )
    return exits, exits - deaths


def step_measles(params: Values, state: Values, inputs: Values) -> Values:
    """He, Ionides and King (2010), "Plug-and-play inference for disease dynamics"."""
    noise_variance, cohort = params["sigmaSE"] ** 2, params["cohort"]
    mean_rate = params["R0"] * -jnp.expm1(-(params["gamma"] + _MEASLES_DEATH_RATE) * _DAY) / _DAY

    def advance_day(carry: tuple[Values, Array], covariates: Values) -> Any:
        state, cases = carry
        contrast = jnp.where(covariates["is_term"], 1 / _TERM_FRACTION - 1, -1.0)
        transmission = mean_rate * (1 + params["amplitude"] * contrast)
        noise = numpyro.sample("noise", dist.Gamma(_DAY / noise_variance, _DAY / noise_variance))
        force = noise * transmission * (state["i"] + params["iota"]) / covariates["pop"]
        entry_fraction = (1 - cohort) * _DAY + cohort * covariates["is_entry_day"]
        births = numpyro.sample("births", dist.Poisson(covariates["birthrate"] * entry_fraction))
        s_exits, exposed = sample_exits("s", state["s"], force)
        e_exits, infectious = sample_exits("e", state["e"], params["sigma"])
        i_exits, recovered = sample_exits("i", state["i"], params["gamma"])
        changes = {"s": births - s_exits, "e": exposed - e_exits, "i": infectious - i_exits}
        return (jax.tree.map(jnp.add, state, changes), cases + recovered), None

    covariates = {name: inputs[name] for name in ("pop", "birthrate", "is_term", "is_entry_day")}
    (state, cases), _ = lax.scan(advance_day, (state, 0), covariates)
    mean, reports = params["rho"] * cases, inputs["reports"]
    sd = jnp.sqrt(mean * (1 - params["rho"] + params["psi"] ** 2 * mean)) + _MIN_LIKELIHOOD
    lower = jnp.where(reports > 0, norm.cdf(reports - 0.5, mean, sd), 0.0)
    numpyro.factor("reports", jnp.log(norm.cdf(reports + 0.5, mean, sd) - lower + _MIN_LIKELIHOOD))
    return state


def step_heston(params: Values, variance: Array, inputs: Values) -> Array:
    """Heston's (1993) stochastic volatility with leverage, in daily Euler steps."""
    residual = inputs["previous_return"] - params["mu"] + variance / 2
    reversion = params["kappa"] * (params["theta"] - variance)
    mean = variance + reversion + params["xi"] * params["rho"] * residual
    sd = params["xi"] * jnp.sqrt(variance * (1 - params["rho"] ** 2))
    variance = jnp.maximum(numpyro.sample("variance", dist.Normal(mean, sd)), 1e-32)
    numpyro.sample("return", dist.Normal(params["mu"] - variance / 2, jnp.sqrt(variance)))
    return variance


def build_cholera_case() -> Case:
    from pypomp.models import dacca

    peer_model = dacca()
    params = _get_params(peer_model)
    covariates = _interpolate_covariates(peer_model, _CHOLERA_SUBSTEPS)
    for name in ("bs", "omegas"):
        params[name] = np.array([params.pop(f"{name}{index}") for index in range(1, 7)])
    fractions = [params.pop(f"{name}_0") for name in ("S", "I", "Y", "R1", "R2", "R3")]
    params |= {"fractions": np.array(fractions), "population": covariates["pop"][0, 0]}
    inputs = {name: covariates[name] for name in ("pop", "dpopdt", "trend")}
    inputs["season"] = np.stack([covariates[f"seas{index}"] for index in range(1, 7)], -1)
    inputs["deaths"] = peer_model.ys["deaths"].to_numpy()
    return Case(smcgpu.Model(init_cholera, step_cholera), {}, params, inputs, peer_model)


def build_measles_case() -> Case:
    from pypomp import PompParameters
    from pypomp.models import UKMeasles

    peer_model = UKMeasles.pomp("London", PompParameters(UKMeasles.AK_mles()["London"].to_dict()))
    params = _get_params(peer_model)
    covariates = _interpolate_covariates(peer_model, _MEASLES_SUBSTEPS)
    fractions = [params.pop(f"{name}_0") for name in "SEIR"]
    params |= {"fractions": np.array(fractions), "population": covariates["pop"][0, 0]}
    phase = covariates["time"] % 1
    day = phase / _DAY
    inputs = {name: covariates[name] for name in ("pop", "birthrate")} | {
        "is_term": np.any([(first <= day) & (day <= last) for first, last in _SCHOOL_TERMS], 0),
        "is_entry_day": abs(phase - _SCHOOL_ENTRY_DAY / 365) < _DAY / 2,
        "reports": peer_model.ys["cases"].to_numpy(float),
    }
    return Case(smcgpu.Model(init_measles, step_measles), {}, params, inputs, peer_model)


def build_sp500_case() -> Case:
    from pypomp.models import spx

    peer_model = spx()
    returns = peer_model.ys["y"].to_numpy()
    model = smcgpu.Model(lambda params: params["V_0"], step_heston)
    inputs = {"previous_return": np.append(0.0, returns[:-1])}
    return Case(model, {"return": returns}, _get_params(peer_model), inputs, peer_model)


# Each case's builder, and its target ratio on a CPU and on a GPU.
CASES = {
    "cholera": (build_cholera_case, 5, 10),
    "measles": (build_measles_case, 5, 5),
    "sp500": (build_sp500_case, 5, 3.5),
}


def run(race: Race, only: Collection[str]) -> Iterator[Line]:
    if not installed({"pypomp": None}):
        return
    for name in [name for name in CASES if name in only] or CASES:
        build_case, cpu_target, gpu_target = CASES[name]
        case, target = build_case(), cpu_target if jax.default_backend() == "cpu" else gpu_target
        for sizes in parse_sizes(only, _SIZES):
            filter_count, particle_count = sizes
            engines = {
                "smcgpu": [build_way(case, *sizes)],
                "pypomp": [build_peer_way(case, *sizes)],
            }
            yield from lines(
                f"{name} {filter_count}x{particle_count}",
                race.run(engines, filter_count, first_runs=12),
                lambda timing: timing.seconds,
                "s",
                {"smcgpu": target},
                filter_count * particle_count,
            )


def build_way(case: Case, filter_count: int, particle_count: int) -> Way:
    options: Values = {"particles": particle_count, "ess_threshold": 1, "delay": False}

    def estimate_evidence(key: Array, data: Values, params: Values, inputs: Values) -> Array:
        return smcgpu.filter(key, case.model, data, params, inputs=inputs, **options).log_evidence

    batched = jax.vmap(estimate_evidence, (0, None, None, None))
    function = estimate_evidence if filter_count == 1 else batched
    return Way(function, (case.data, case.params, case.inputs))


def build_peer_way(case: Case, filter_count: int, particle_count: int) -> Way:
    from pypomp import functional

    def estimate_evidence(keys: Array, struct: Any, values: Array) -> Array:
        keys = keys.reshape(1, filter_count)
        return functional.pfilter(struct, values[None], particle_count, keys)["logLik"]

    params = _get_params(case.peer_model)
    values = np.float32([params[name] for name in case.peer_model.canonical_param_names])
    return Way(estimate_evidence, (case.peer_model.to_struct(), values))


def _get_params(peer_model: Any) -> Values:
    names = peer_model.canonical_param_names
    return dict(zip(names, peer_model.theta.to_jax_array(names)[0].tolist(), strict=True))


def _interpolate_covariates(peer_model: Any, substep_count: int) -> Values:
    """Return the time and each covariate at each substep's start, shaped (rows, substeps)."""
    edges = np.append(peer_model.t0, peer_model.ys.index.to_numpy(float))
    times = np.linspace(edges[:-1], edges[1:], substep_count, endpoint=False, axis=1)
    interpolate = functools.partial(np.interp, times, peer_model.covars.index.to_numpy(float))
    return {"time": times} | {name: interpolate(x) for name, x in peer_model.covars.items()}
