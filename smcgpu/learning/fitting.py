"""Maximum likelihood."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from smcgpu.compiler.caches import cache_per_program
from smcgpu.errors import ConvergenceWarning, ModelError, suggest
from smcgpu.inference import options
from smcgpu.inference.arrays import is_traced
from smcgpu.inference.compiling import compiled
from smcgpu.inference.devices import Devices, spread_of
from smcgpu.inference.ending import Ending
from smcgpu.inference.jobs import job, only
from smcgpu.inference.placement import bind_device, select_device
from smcgpu.inference.population import Scheme
from smcgpu.inference.precision import select_precision
from smcgpu.inference.problem import prepare
from smcgpu.inference.reporting import log_evidence, outcome_fields, warn
from smcgpu.kernels import genealogy
from smcgpu.kernels.numerics import real_type
from smcgpu.kernels.random import Counter
from smcgpu.kernels.weights import Weights
from smcgpu.learning import probing, searches, stalls
from smcgpu.learning.checks import audit_fit
from smcgpu.learning.coordinates import Space
from smcgpu.learning.likelihood import Likelihood, Study, log_likelihood
from smcgpu.model import Model
from smcgpu.results.labels import labelled
from smcgpu.results.parameters import FitResult

_SEARCHES = {"lbfgs": searches.QuasiNewton, "gradient": searches.Ascent, "if2": searches.Iterated}
_ITERATIONS = {"lbfgs": 60, "gradient": 300, "if2": 100}
_FEW_PARAMETERS = 12  # for iterated filtering
_REPLICATES = 16
_STILL_RISING = 1.0  # in log likelihood, over the last tenth of a search


@options.checked
@select_precision
def fit(
    key: Array,
    model: Model,
    data: Any,
    params: Mapping[str, Any] | None = None,
    *,
    start: Mapping[str, Any] | Sequence[Mapping[str, Any]],
    inputs: Any = None,
    particles: int = 1000,
    algorithm: str = "auto",
    constraints: Mapping[str, Any] | None = None,
    iterations: int | None = None,
    optimiser: Any = None,
    delay: bool = True,
    devices: Devices = None,
) -> FitResult:
    """Maximise the likelihood over the names in `start`. The prior's density plays no part.

    Args:
        start: First values, each any pytree of reals. A list of such dicts runs them as one batch.
        algorithm: "lbfgs" for an exact plan, "if2" for iterated filtering, or "gradient". "auto" is
            the first if it can be, then the second for up to 12 numbers and no `optimiser`.
        constraints: NumPyro constraints by name. A site of `prior` keeps to its support anyway.
        iterations: By default 60, 100 and 300 for those three.
        optimiser: For "gradient", any of optax's. By default Adam, from a rate of 0.05 down to 0.
        devices: Those that share the starts.

    Raises:
        InferenceError: If the search cannot move a parameter from a value that is not a maximum,
            or if the likelihood does not depend on it. Under `jit` the status is `STALLED`.

    Example:
        >>> import jax, smcgpu
        >>> from smcgpu.models import nile
        >>> flows, fixed = {"flow": [1120.0, 1160.0, 963.0, 1210.0]}, {"sd_level": 38.0}
        >>> best = smcgpu.fit(jax.random.key(0), nile.plain, flows, fixed, start={"sd_flow": 50.0})
        >>> round(float(best.params["sd_flow"]))
        107
    """
    options.check_key(key)
    options.check_model(model)
    starts, params = _starts(start, constraints or {}), dict(params or {})
    first = jax.tree.map(lambda x: x if is_traced(x) else np.asarray(x, real_type()), starts[0])
    plan, given, rows = prepare(model, params | first, data=data, inputs=inputs, delay=delay)
    _check_names(plan.stages, first, params)
    study = Study(given, rows)
    likelihood = Likelihood(plan, particles, Scheme(ess_threshold=0.5))
    if exact := likelihood.is_exact(study):
        likelihood = likelihood._replace(size=1)
    space = Space.of(model.prior, dict(constraints or {}), params, first)
    positions = jnp.stack([space.position(params, each) for each in starts])
    space = space.identify_supports(plan.stages.signature.params, given.params, positions[0])

    algorithm = _algorithm(algorithm, exact, positions.shape[1], optimiser)
    steps = iterations or _ITERATIONS[algorithm]
    spread = spread_of(devices, "starts", len(starts))

    def run_search(space: Space, positions: Array) -> stalls.Attempt:
        settings = searches.Settings(
            likelihood, space, steps, optimiser or _optimiser(algorithm, steps), spread
        )
        searched = study
        if algorithm == "if2":
            count = positions.shape[1]
            own = {
                searches.SWARM: np.zeros((particles, count)),
                searches.JITTER: np.zeros((2, count)),
            }
            wandering = prepare(
                searches.perturbed(model, space),
                params | own,
                data=data,
                inputs=inputs,
                delay=delay,
            )
            settings = settings._replace(
                likelihood=Likelihood(wandering.plan, particles, likelihood.scheme)
            )
            searched = Study(*wandering[1:])
        search = job(only(_SEARCHES[algorithm]), settings, _work, _estimate_step_work)
        ends, trace = search(steps, key, searched, positions)
        result, noise_sd = _judge(likelihood, space, algorithm)(key, study, ends, trace)
        result = audit_fit(result, plan, study)
        best_index = result.end_evidences.argmax()
        best_path = lax.stop_gradient((study, positions[best_index], ends[best_index], noise_sd))
        probe = probing.build_probe(likelihood, space)(key, *best_path)
        return stalls.Attempt(
            stalls.flag_precision_loss(result, probe, plan.stages), space, ends, probe
        )

    device = select_device(likelihood.estimate_step_work(study) * len(starts), spread)
    search_on_device = bind_device(run_search, device)
    attempt = search_on_device(space, positions)
    if is_traced(attempt.result.status):
        return labelled(stalls.flag_stall(attempt), data, inputs)
    attempt = stalls.restart_stalled_search(attempt, search_on_device)
    stalls.check_for_stall(
        attempt, functools.partial(probing.compute_gradient, likelihood, key, study)
    )
    _warn_if_unsettled(attempt.result)
    return labelled(attempt.result, data, inputs)


def _starts(start: Any, constraints: Mapping[str, Any]) -> list[dict[str, Any]]:
    starts = list(start) if isinstance(start, list | tuple) else [start]
    if not starts or not all(isinstance(each, Mapping) and each for each in starts):
        raise ModelError("start must be a dict of first values, or a list of such dicts.")
    if len({str(jax.tree.map(np.shape, dict(each))) for each in starts}) > 1:
        raise ModelError("All starts must have the same names, with values of the same shapes.")
    for name in constraints.keys() - starts[0].keys():
        raise ModelError(f"constraints has {name!r}, which start lacks. {suggest(name, starts[0])}")
    return list(map(dict, starts))


def _check_names(stages: Any, start: Mapping[str, Any], params: Mapping[str, Any]) -> None:
    if both := sorted(start.keys() & params.keys()):
        raise ModelError(f"{both} are in both start and params. Each must be free or else fixed.")
    if stages.unknowns:
        raise ModelError(
            f"The unknowns {list(stages.unknowns)} are not in start. "
            "Add them, or fix them in params."
        )
    places = stages.signature.params.fill(range(len(stages.start.inputs)))
    graphs = (stages.start, stages.step)
    for name in start:
        if not any(g.inputs[i] in g.used for g in graphs for i in jax.tree.leaves(places[name])):
            raise ModelError(f"start has {name!r}, which the model never reads.")


def _algorithm(chosen: str, exact: bool, count: int, optimiser: Any) -> str:
    if chosen == "auto":
        noisy = "if2" if count <= _FEW_PARAMETERS else "gradient"
        chosen = "gradient" if optimiser else "lbfgs" if exact else noisy
    if chosen == "lbfgs" and not exact:
        raise ModelError('algorithm="lbfgs" needs an exact plan. See smcgpu.explain for why not.')
    if optimiser and chosen != "gradient":
        raise ModelError(f'An optimiser is for algorithm="gradient", not {chosen!r}.')
    return chosen


@functools.lru_cache(maxsize=64)
def _optimiser(algorithm: str, steps: int) -> Any:
    import optax  # slow to load

    if algorithm == "lbfgs":
        return optax.lbfgs()
    return optax.adam(optax.cosine_decay_schedule(0.05, steps), b2=0.9)


def _estimate_step_work(
    settings: searches.Settings, key: Array, study: Study, starts: Array
) -> float:
    return settings.likelihood.estimate_step_work(study) * len(starts)


def _work(settings: searches.Settings, key: Array, study: Study, starts: Array) -> float:
    return 4 * settings.likelihood.work(study) * len(starts)


@cache_per_program
def _judge(likelihood: Likelihood, space: Space, algorithm: str) -> Any:
    def judge(key: Array, study: Study, ends: Array, trace: Array) -> tuple[FitResult, Array]:
        """Also return the sd of one filter's log likelihood at the best end."""
        params = likelihood.plan.stages.signature.params.fill(study.given.params)
        count, counter = 1 if likelihood.is_exact(study) else _REPLICATES, Counter.from_key(key)

        def estimates(values: Any, counter: Counter) -> tuple[Array, Array, Any, Array]:
            def once(_: Any, number: Array) -> tuple[Any, Array]:
                last = likelihood.filter(study, values, counter.fold(number)).whole()
                return last, log_likelihood(last)

            blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(once, None, 0)[0])
            last, logs = lax.scan(once, blank, jnp.arange(count))
            weights = Weights.from_log(logs)
            error = (weights.relative * count / weights.total).std() / max(count - 1, 1) ** 0.5
            score = jnp.nan_to_num(weights.log_mean(), nan=-jnp.inf, neginf=-jnp.inf)
            return score, error, last, logs.std(where=jnp.isfinite(logs))

        values = jax.vmap(functools.partial(space.values, params))(ends)
        scores = jnp.zeros(1)
        if len(ends) > 1:
            scores = lax.map(lambda each: estimates(each, counter.fork("rank"))[0], values)
        best = genealogy.at(values, scores.argmax())
        # Fresh filters, since the maximum of the scores is biased upward.
        score, error, last, noise_sd = estimates(best, counter.fork("final"))
        outcome = outcome_fields(likelihood.plan.stages, last.failure)
        ending = Ending.of(likelihood.plan, last)
        result = FitResult(
            params=best,
            log_evidence=log_evidence(outcome["status"], score),
            standard_error=error,
            ends=values,
            end_evidences=scores if len(ends) > 1 else score[None],
            trace=trace,
            algorithm=algorithm,
            ending=dataclasses.replace(ending, params=likelihood.given(study, best).params),
            **outcome,
        )
        return result, noise_sd

    return compiled(judge)


def _warn_if_unsettled(result: FitResult) -> None:
    trace = np.asarray(result.trace)[np.argmax(result.end_evidences)]
    tenth = max(len(trace) // 10, 1)
    earlier, later = trace[-2 * tenth :][:tenth], trace[-tenth:]
    with np.errstate(invalid="ignore"):
        rise, noise = later.mean() - earlier.mean(), np.diff(trace[-2 * tenth :]).std() / tenth**0.5
    if rise > _STILL_RISING + 3 * noise:
        warn(
            f"The log likelihood was still rising, by {rise:.1f} over the last tenth of the "
            "search. Raise iterations, or start again from result.params.",
            ConvergenceWarning,
        )
