"""Particle marginal Metropolis-Hastings (Andrieu, Doucet and Holenstein 2010)."""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from smcgpu.compiler import verdict
from smcgpu.compiler.caches import cache_per_program
from smcgpu.compiler.skeleton import Skeleton, split
from smcgpu.errors import ModelError
from smcgpu.inference import options
from smcgpu.inference.compiling import compiled, is_outermost
from smcgpu.inference.devices import Devices, spread_of
from smcgpu.inference.ending import with_params
from smcgpu.inference.jobs import job, only
from smcgpu.inference.placement import select_device, use_device
from smcgpu.inference.population import Failure
from smcgpu.inference.precision import (
    select_precision,
)
from smcgpu.inference.problem import Guide
from smcgpu.kernels import moves
from smcgpu.kernels.gradients import has_gradient
from smcgpu.kernels.moves import HMC, RandomWalk, Scale
from smcgpu.kernels.random import Counter
from smcgpu.learning.checks import check_posterior, needs_unknowns
from smcgpu.learning.likelihood import (
    Likelihood,
    Study,
    is_fault,
    log_likelihood,
    with_unknowns_free,
)
from smcgpu.learning.prior import Prior
from smcgpu.learning.sampling import Sampling, Settings, State, Transition
from smcgpu.model import Model
from smcgpu.results.labels import labelled
from smcgpu.results.parameters import ChainResult

PILOT = 200  # iterations
_SEARCH = 20  # draws from the prior, the best of which a chain starts from
_VARIANCE = 1.2  # of the log evidence, near the optimum (Doucet et al. 2015; Sherlock et al. 2015)
_FIRST_SIZE, _LARGEST_SIZE, _REPLICATES = 128, 2**16, 12


@options.checked
@select_precision
def pmmh(
    key: Array,
    model: Model,
    data: Any,
    params: Mapping[str, Any] | None = None,
    *,
    inputs: Any = None,
    particles: int | str = "auto",
    chains: int = 4,
    warmup: int = 500,
    draws: int = 1000,
    delay: bool = True,
    resampler: str = "systematic",
    ess_threshold: float = 0.5,
    proposal: Guide | None = None,
    lookahead: Guide | None = None,
    alive: bool | int = False,
    devices: Devices = None,
) -> ChainResult:
    """Draw the unknown parameters by Metropolis-Hastings, with a filter for each proposal.

    With an exact plan it is Hamiltonian Monte Carlo on the exact likelihood. The other arguments
    are those of `filter`.

    Args:
        particles: For each filter. "auto" takes enough for the log evidence to have a variance of
            about 1.2, up to 65,536, as pilot runs find.
        chains: How many are run, as one batch.
        warmup: The iterations in which proposals adapt, which are not returned.
        draws: The iterations that each chain returns.
        devices: Those that share the chains.

    Example:
        >>> import jax, smcgpu
        >>> from smcgpu.models import nile
        >>> flows = {"flow": [1120.0, 1160.0, 963.0, 1210.0]}
        >>> smcgpu.pmmh(jax.random.key(0), nile.plain, flows).draws["sd_flow"].shape
        (4, 1000)
    """
    options.check_key(key)
    size = _FIRST_SIZE if particles == "auto" else int(particles)
    scheme = options.scheme(resampler, ess_threshold, alive)
    stages, plan, study = with_unknowns_free(
        model, data, params, inputs, delay=delay, proposal=proposal, lookahead=lookahead
    )
    needs_unknowns(stages)
    spread, start = spread_of(devices, "chains", chains), None
    settings = Settings(
        stages, Likelihood(plan, size, scheme), RandomWalk(), chains, warmup, draws, None, spread
    )
    settings = marginal_settings(settings, study)
    if particles == "auto" and not settings.likelihood.is_exact(study):
        settings, start = _sized(settings, key, study)
    result = with_params(run_chains(settings, key, study, start)[0], study.params)
    return labelled(check_posterior(result, stages, plan, study), data, inputs)


def marginal_settings(settings: Settings, study: Study) -> Settings:
    """With the move that suits the likelihood."""
    if not settings.likelihood.is_exact(study):
        return settings._replace(move=RandomWalk(acceptance=0.2))
    settings = settings._replace(likelihood=settings.likelihood._replace(size=1))
    return settings._replace(
        move=HMC(leapfrogs=8) if _is_smooth(*settings[:2], split(study)[1]) else RandomWalk()
    )


def run_chains(settings: Settings, key: Array, study: Study, start: Array | None) -> Any:
    """The result, and where each chain ended."""
    run = job(only(_Marginal), settings, chain_work, estimate_step_work)
    return run(settings.warmup + settings.draws, key, study, start)


def estimate_step_work(settings: Settings, key: Array, study: Study, start: Any) -> float:
    return settings.likelihood.estimate_step_work(study) * settings.chains


def chain_work(settings: Settings, key: Array, study: Study, start: Any) -> float:
    return settings.likelihood.work(study) * settings.chains * (1 + 2 * settings.move.gradients)


@cache_per_program
def _is_smooth(stages: Any, likelihood: Likelihood, shapes: Skeleton) -> bool:
    study = shapes.fill(shapes.shapes())

    def log_density(position: Array, study: Study) -> Array:
        values, _, log_prior = Prior(stages, study.params).at(position)
        counter = Counter.from_key(jnp.zeros(2, np.uint32))
        return log_prior + log_likelihood(likelihood.filter(study, values, counter).whole())

    prior = Prior(stages, study.params)
    return prior.is_real and has_gradient(log_density, jnp.zeros(prior.size), study)


def _sized(settings: Settings, key: Array, study: Study) -> tuple[Settings, Array | None]:
    """With enough particles where pilot chains end, and those places."""
    if not is_outermost():
        raise ModelError('particles="auto" needs pilot runs, so under jit or vmap give a number.')
    start = None
    for attempt in range(4):
        own, size = jax.random.fold_in(key, attempt), settings.likelihood.size
        pilot, start = run_chains(settings._replace(warmup=PILOT, draws=1), own, study, start)
        with use_device(
            select_device(settings.likelihood.estimate_step_work(study), settings.spread)
        ):
            variance = float(_variance(*settings[:2])(own, study, start))
        variance = variance if variance < 16 else 16.0  # also if some runs had no survivors
        wanted = 2 ** round(math.log2(max(size * variance / _VARIANCE, 16)))
        likelihood = settings.likelihood._replace(size=min(wanted, _LARGEST_SIZE))
        settings, start = settings._replace(likelihood=likelihood), None if pilot.status else start
        if is_fault(pilot.ending.failure):
            pilot.raise_on_failure()
        if variance < 4 * _VARIANCE or size == _LARGEST_SIZE:
            break
    return settings, start


@cache_per_program
def _variance(stages: Any, likelihood: Likelihood) -> Any:
    def variance(key: Array, study: Study, positions: Array) -> Array:
        def estimate(position: Array, counter: Counter) -> Array:
            values = Prior(stages, study.params).at(position).values
            return log_likelihood(likelihood.filter(study, values, counter).whole())

        repeated = positions.repeat(_REPLICATES, 0)
        counters = jax.vmap(Counter.from_key(key).fork("variance").fold)(jnp.arange(len(repeated)))
        found = lax.map(lambda each: estimate(*each), (repeated, counters))
        return found.reshape(len(positions), -1).var(1, ddof=1).mean()

    return compiled(variance)


class _Found(NamedTuple):
    slope: Array
    state: list[Array]
    failure: Failure


class _Marginal(Sampling):
    label = "pmmh"

    @property
    def noisy(self) -> bool:  # type: ignore[override]
        return not self.likelihood.is_exact(self.study)

    def first_state(self, position: Array) -> State:
        shapes = jax.tree.leaves(self.likelihood.plan.stages.state)
        state = [jnp.zeros((len(position), *each.shape), each.dtype) for each in shapes]
        failure = Failure(jnp.zeros(len(position), np.int32), jnp.zeros(len(position)))
        found = _Found(jnp.zeros_like(position), state, failure)
        return State(position, jnp.full(len(position), -jnp.inf, position.dtype), found, failure)

    def transition(
        self, state: State, scale: Scale, step: Array, number: Array, counter: Counter
    ) -> Transition:
        # To search, a chain proposes a draw from the prior by taking no step from it.
        fresh = self.prior_draws(counter.fork("search"), self.settings.chains)
        lost = ~(state.log_density > -jnp.inf)
        searching = lost | (number < min(_SEARCH, self.settings.warmup // 2) * self.searches)
        origin = jnp.where((searching & (number > 0))[:, None], fresh, state.position).T

        def chains(log_density: moves.LogDensity) -> moves.Chains:
            return moves.Chains(
                self.settings.move, log_density, scale, jnp.zeros(origin.shape, bool)
            )

        known = chains(lambda at: (_sloped(state.log_density, state.extra.slope, at), state.extra))
        proposal, log_ratio = chains(functools.partial(self._estimated, counter)).propose(
            counter, known.begin(counter, origin), jnp.where(searching, 1e-9, step)
        )
        own = counter.at(lax.iota(np.uint32, len(lost)))
        accepted, chances = moves.accept(own, proposal.log_density, log_ratio)
        failure = proposal.extra.failure
        new = State(
            scale.position(proposal.standard).T, proposal.log_density, proposal.extra, failure
        )
        state = moves.either(accepted, new, state)._replace(failure=failure)
        return Transition(state, chances, ~(proposal.log_density > -jnp.inf), is_fault(failure))

    def output(self, state: State, counter: Counter) -> tuple[list[Array], None, None]:
        return state.extra.state, None, None

    def _estimated(self, counter: Counter, positions: Array) -> tuple[Array, _Found]:
        def estimate(position: Array, counter: Counter) -> tuple[Array, tuple[Any, Failure]]:
            values, _, log_prior = self.prior.at(position)
            last = self.likelihood.filter(self.study, values, counter).whole()
            state = self.likelihood.last_state(lax.stop_gradient(last), counter.fork("last"))
            failure = last.failure._replace(
                verdict=jnp.where(log_prior > -jnp.inf, last.failure.verdict, verdict.DEAD)
            )
            return log_prior + log_likelihood(last), (state, failure)

        arguments = lax.stop_gradient(positions).T, self.each_chain(counter.fork("filter"))
        if self.settings.move.gradients:
            (density, found), slope = self.for_chains(jax.value_and_grad(estimate, has_aux=True))(
                *arguments
            )
        else:
            (density, found) = self.for_chains(estimate)(*arguments)
            slope = jnp.zeros_like(arguments[0])
        slope = jnp.where(jnp.isfinite(slope), slope, 0.0)
        return _sloped(density, slope, positions), _Found(slope, *found)


def _sloped(value: Array, slope: Array, positions: Array) -> Array:
    """`value`, as a function of the positions that has this `slope`."""
    return value + (slope.T * (positions - lax.stop_gradient(positions))).sum(0)
