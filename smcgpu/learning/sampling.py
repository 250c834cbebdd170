"""Markov chains over the unknowns, run as one batch, whose proposals adapt during warm-up."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from smcgpu.compiler import verdict
from smcgpu.compiler.stages import Stages
from smcgpu.inference.population import Failure
from smcgpu.inference.reporting import outcome_fields
from smcgpu.inference.sweeps import Sweep
from smcgpu.kernels import genealogy, moves
from smcgpu.kernels.moves import Move, Scale
from smcgpu.kernels.random import Counter
from smcgpu.kernels.spreading import TOGETHER, Spread
from smcgpu.learning.likelihood import Likelihood, Study, ending_of
from smcgpu.learning.prior import Prior
from smcgpu.results.parameters import ChainResult

_REFIT = 10  # iterations between fits of the proposal's Gaussian
_WIDER = 1.2  # than the chains' own spread, so that the tails are reached
_NOISY_STEP = 0.7  # over the root of the dimension: a smaller step cannot beat an estimate's noise
_FAR_BEHIND = 15.0  # in log density, and two more for each dimension


class Settings(NamedTuple):
    stages: Stages  # with the unknowns free
    likelihood: Likelihood
    move: Move
    chains: int
    warmup: int
    draws: int
    paths: frozenset[str] | None = None  # the sites to return with whole paths, if any are
    spread: Spread = TOGETHER  # of the chains


class State(NamedTuple):
    """Each field has the chains first."""

    position: Array
    log_density: Array
    extra: Any
    failure: Failure  # of the latest attempt


class Transition(NamedTuple):
    state: State
    chances: Array
    impossible: Array
    faulty: Array


class _Progress(NamedTuple):
    state: State
    scale: Scale
    step: Array
    history: Array  # (warm-up, chains, coordinates)
    kept: Any
    tallies: list[Array]


class Sampling(Sweep):
    """Given a `start` for each chain, or None to search the prior for one."""

    unit = "draw"
    noisy = False

    def __init__(self, settings: Settings, key: Array, study: Study, start: Array | None) -> None:
        self.settings, self.study, self.start = settings, study, start
        self.likelihood, self.prior = settings.likelihood, Prior(settings.stages, study.params)
        self.counter = Counter.from_key(key)
        self.items = self.numbers = jnp.arange(settings.warmup + settings.draws, dtype=np.int32)

    @abc.abstractmethod
    def first_state(self, position: Array) -> State:
        """It may have a log density of minus infinity until the first transition."""

    @abc.abstractmethod
    def transition(
        self, state: State, scale: Scale, step: Array, number: Array, counter: Counter
    ) -> Transition:
        """One iteration of every chain."""

    @abc.abstractmethod
    def output(self, state: State, counter: Counter) -> tuple[list[Array], Any, Any]:
        """A draw of the last state's arrays and, if wanted, of all states and sites."""

    def each_chain(self, counter: Counter) -> Counter:
        """A counter for each, to `vmap` over."""
        return jax.vmap(counter.fold)(jnp.arange(self.settings.chains))

    def for_chains(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`vmap`, for the costly work. Every device gets all the results, and does the rest."""
        spread = self.settings.spread
        return lambda *arrays: spread.whole(spread.map(function)(*arrays))

    def prior_draws(self, counter: Counter, count: int) -> Array:
        return jax.vmap(lambda i: self.prior.draw(counter.at(i)))(jnp.arange(count))

    def begin(self) -> _Progress:
        _, _, _, chains, warmup, draws, *_ = self.settings
        spread = self.prior_draws(self.counter.fork("spread"), max(chains, 64))
        state = self.first_state(spread[:chains] if self.start is None else self.start)
        scale = Scale.of(spread.T, jnp.ones(len(spread)), jnp.ones(()), jnp.zeros(()))
        scale = scale._replace(centre=state.position.mean(0)[:, None])
        kept = genealogy.blank(jax.eval_shape(self._kept, state, self.counter), draws)
        history = genealogy.blank(state.position, max(warmup, 1))
        return _Progress(state, scale, jnp.full((), 0.3), history, kept, [jnp.zeros(chains)] * 3)

    def advance(self, now: _Progress, number: Array, counter: Counter) -> tuple[_Progress, None]:
        warmup = self.settings.warmup
        state, *tallies = self.transition(now.state, now.scale, now.step, number, counter)
        now = now._replace(state=state)
        if self.prior.size and warmup:
            now = self._adapted(now, number, tallies[0].mean())
        place = jnp.maximum(number - warmup, 0)
        kept = genealogy.written(now.kept, place, self._kept(state, counter.fork("output")))
        totals = [
            old + (number >= warmup) * new for old, new in zip(now.tallies, tallies, strict=True)
        ]
        return now._replace(kept=kept, tallies=totals), None

    def finish(self, last: _Progress, outputs: None) -> tuple[ChainResult, Array]:
        """Also give where each chain ended."""
        stages, (plan, size, _), _, chains, _, draws, *_ = self.settings
        possible, values, carried, states, sites = jax.tree.map(
            lambda x: x.swapaxes(0, 1), last.kept
        )
        stuck, ended = ~possible[:, 0], jnp.int32(len(self.study.rows.number) - 1)
        row, cause = genealogy.at(last.state.failure, stuck.argmax())
        cause = jnp.where(verdict.failed(cause), cause, verdict.DEAD)
        failure = Failure(jnp.where(stuck.any(), row, ended), jnp.where(stuck.any(), cause, 0.0))
        flat = [x.reshape(chains * draws, *x.shape[2:]) for x in carried]
        result = ChainResult(
            draws=values,
            states=states,
            sites=sites,
            acceptance=last.tallies[0] / draws,
            impossible=last.tallies[1].astype(int),
            faults=last.tallies[2].astype(int),
            particles=size,
            ending=ending_of(stages, flat, chains * draws, failure),
            **outcome_fields(plan.stages, failure),
        )
        return self.settings.spread.whole((result, last.state.position))

    def _kept(self, state: State, counter: Counter) -> Any:
        values, carried, _ = jax.vmap(self.prior.at)(state.position)
        arrays, states, sites = self.output(state, counter)
        return state.log_density > -jnp.inf, values, [*arrays, *carried], states, sites

    def _adapted(self, now: _Progress, number: Array, acceptance: Array) -> _Progress:
        warmup, size, state = self.settings.warmup, self.prior.size, now.state
        warming, late = number < warmup, number > 2 * warmup // 3
        step = moves.adapted(self.settings.move, now.step, acceptance, jnp.where(late, 0.1, 0.5))
        if self.noisy:
            step = jnp.maximum(step, (number > warmup // 2) * _NOISY_STEP / size**0.5)

        # Once, a chain that is caught far below the best is moved to join it.
        behind = state.log_density < state.log_density.max() - _FAR_BEHIND - 2 * size
        best = genealogy.at(state, state.log_density.argmax())
        best = jax.tree.map(lambda x, xs: jnp.broadcast_to(x, xs.shape), best, state)
        state = moves.either(behind & (number == warmup // 3) & self.searches, best, state)
        history = genealogy.written(now.history, jnp.minimum(number, warmup - 1), state.position)

        def refitted() -> Scale:
            places = jnp.arange(warmup).repeat(self.settings.chains)
            recent = ((places <= number) & (places >= number // 2)).astype(float)
            fitted = Scale.of(history.reshape(-1, size).T, recent, recent.sum() / 10, now.scale.sd)
            return fitted._replace(sd=_WIDER * fitted.sd)

        due = (number % _REFIT == _REFIT - 1) & (number < 0.9 * warmup)
        scale = lax.cond(due, refitted, lambda: now.scale)
        return now._replace(
            state=state, scale=scale, step=jnp.where(warming, step, now.step), history=history
        )

    @property
    def searches(self) -> bool:
        return self.start is None
