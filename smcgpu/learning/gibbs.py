"""Particle Gibbs: a new path given the unknowns, then new unknowns given the path."""

from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from smcgpu.compiler import verdict
from smcgpu.compiler.plan import Purpose
from smcgpu.compiler.planning import replanned
from smcgpu.errors import ModelError
from smcgpu.inference import options
from smcgpu.inference.devices import Devices, spread_of
from smcgpu.inference.ending import with_params
from smcgpu.inference.jobs import job, only
from smcgpu.inference.population import Failure, Scheme
from smcgpu.inference.precision import (
    select_precision,
)
from smcgpu.kernels import moves
from smcgpu.kernels.moves import MALA, Move, Scale
from smcgpu.kernels.random import Counter
from smcgpu.learning.checks import check_posterior
from smcgpu.learning.conditional import Path, Paths
from smcgpu.learning.likelihood import Likelihood, is_fault, with_unknowns_free
from smcgpu.learning.marginal import (
    PILOT,
    chain_work,
    estimate_step_work,
    marginal_settings,
    run_chains,
)
from smcgpu.learning.sampling import Sampling, Settings, State, Transition
from smcgpu.model import Model
from smcgpu.results.labels import labelled
from smcgpu.results.parameters import ChainResult

_MOST_UNASKED = 2**24  # numbers in the paths that are returned by default
_PILOT_SIZE = 128


@options.checked
@select_precision
def particle_gibbs(
    key: Array,
    model: Model,
    data: Any,
    params: Mapping[str, Any] | None = None,
    *,
    inputs: Any = None,
    particles: int = 32,
    chains: int = 4,
    warmup: int = 500,
    draws: int = 1000,
    move: Move = MALA(),  # noqa: B008  (it is frozen)
    paths: bool | None = None,
    keep: Collection[str] | None = None,
    delay: bool = True,
    devices: Devices = None,
) -> ChainResult:
    """Draw the unknown parameters and the hidden path in turn, with ancestor sampling.

    It is right with any number of particles from 2. The other arguments are those of `pmmh`.

    Args:
        move: For the unknowns given the path, with whatever is marginalised integrated out.
        paths: Whether to return `states` and `sites`. By default they are returned if there are no
            unknowns, or if the states come to under 2**24 numbers.
        keep: Which sites, as for `smooth`.

    Example:
        >>> import jax, smcgpu
        >>> from smcgpu.models import nile
        >>> flows = {"flow": [1120.0, 1160.0, 963.0, 1210.0]}
        >>> smcgpu.particle_gibbs(jax.random.key(0), nile.plain, flows).states["level"].shape
        (4, 1000, 4)
    """
    options.check_key(key)
    if particles < 2 or not isinstance(move, Move):
        raise ModelError(
            "Particle Gibbs needs at least 2 particles, and a move such as smcgpu.MALA()."
        )
    stages, plan, study = with_unknowns_free(model, data, params, inputs, delay=delay)
    numbers = sum(x.size for x in jax.tree.leaves(stages.state)) * len(study.rows.number)
    if paths is None:
        paths = not stages.unknowns or numbers * chains * draws < _MOST_UNASKED

    spread, start = spread_of(devices, "chains", chains), None
    if stages.unknowns:  # from a poor start, a path and its unknowns hold each other back
        likelihood = Likelihood(plan, max(particles, _PILOT_SIZE), Scheme(ess_threshold=0.5))
        pilot = Settings(stages, likelihood, move, chains, PILOT, 1, None, spread)
        pilot = marginal_settings(pilot, study)
        start = run_chains(pilot, jax.random.fold_in(key, 0), study, None)[1]
    likelihood = Likelihood(replanned(plan, Purpose.TEMPERING), particles, Scheme())
    names = options.kept_sites(plan, keep) if paths else None
    settings = Settings(stages, likelihood, move, chains, warmup, draws, names, spread)
    run = job(only(_Gibbs), settings, _work, estimate_step_work)
    result = with_params(run(warmup + draws, key, study, start)[0], study.params)
    return labelled(check_posterior(result, stages, plan, study), data, inputs)


def _work(*arguments: Any) -> float:
    return 4 * chain_work(*arguments)


class _Gibbs(Sampling):
    label = "particle_gibbs"
    searches = False

    def first_state(self, position: Array) -> State:
        path = jax.vmap(lambda at: self._paths(at).blank())(position)
        failure = Failure(jnp.zeros(len(position), np.int32), jnp.zeros(len(position)))
        return State(position, jnp.full(len(position), -jnp.inf, position.dtype), path, failure)

    def transition(
        self, state: State, scale: Scale, step: Array, number: Array, counter: Counter
    ) -> Transition:
        def redrawn(position: Array, path: Path, known: Array, counter: Counter) -> Any:
            return self._paths(position).redrawn(path, known, self.likelihood.size, counter)

        def log_density(position: Array, path: Path) -> Array:
            return self.prior.at(position).log_prior + self._paths(position).replay(path)[0]

        known, none = state.log_density > -jnp.inf, jnp.zeros(self.settings.chains)
        path, failure = self.for_chains(redrawn)(
            state.position, state.extra, known, self.each_chain(counter)
        )
        failed = verdict.failed(failure.verdict)
        path = moves.either(failed, state.extra, path)
        state = State(state.position, jnp.where(known | ~failed, 0.0, -jnp.inf), path, failure)
        if not self.prior.size:
            return Transition(state, none + 1, failed, is_fault(failure))

        def sweep(point: moves.Point, attempt: Array) -> tuple[moves.Point, Array]:
            return chains.advance(counter.fork("move").fold(attempt), point, step)

        move, position = self.settings.move, state.position.T
        chains = moves.Chains(
            move,
            lambda at: (self.settings.spread.map(log_density)(at.T, path), None),
            scale,
            jnp.isnan(position),
        )
        last, chances = lax.scan(sweep, chains.begin(counter, position), jnp.arange(move.steps))
        state = state._replace(position=scale.position(last.standard).T)
        return Transition(state, chances.mean(0), failed, is_fault(failure))

    def output(self, state: State, counter: Counter) -> tuple[list[Array], Any, Any]:
        def drawn(position: Array, path: Path, counter: Counter) -> Any:
            paths = self._paths(position)
            if self.settings.paths is not None:
                states, sites = paths.filled(path, self.settings.paths, counter)
                return [x[-1] for x in jax.tree.leaves(states)], states, sites
            return self.likelihood.state_of(paths.replay(path)[2], counter), None, None

        return self.for_chains(drawn)(state.position, state.extra, self.each_chain(counter))

    def _paths(self, position: Array) -> Paths:
        given = self.likelihood.given(self.study, self.prior.at(position).values)
        code = self.likelihood.code(self.study)
        return Paths(code, given, self.study.rows, self.counter.fork("off the tape"))
