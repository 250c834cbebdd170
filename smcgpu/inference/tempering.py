"""Adaptive tempering with waste-free moves (Dau and Chopin 2022).

Each stage raises the likelihood's power as far as the weights allow, resamples a few particles,
and runs a Markov chain from each. Every state of every chain is a particle of the next stage.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from smcgpu.compiler import verdict
from smcgpu.compiler.batching import Batch
from smcgpu.compiler.tape import Record, Redraw
from smcgpu.compiler.timeless import Scores, TimelessProgram
from smcgpu.compiler.vectorised import numbered
from smcgpu.errors import Status
from smcgpu.inference.coordinates import Coordinates
from smcgpu.kernels import moves, random
from smcgpu.kernels.moves import Move, Scale
from smcgpu.kernels.numerics import as_real
from smcgpu.kernels.random import Counter
from smcgpu.kernels.resampling import inherit, resample, systematic
from smcgpu.kernels.weights import CompensatedSum, Weights

MOST_STAGES = 512
_CHAIN = 25  # states kept of each chain
_CORRELATION = 0.6  # between one kept state and the next, which more moves are made to keep to
_MOST_MOVES = 32  # between kept states
_GAIN = 1.0  # of the step, which adapts after each move
_LEAST_RISE = 1e-36


class State(NamedTuple):
    record: Record
    scores: Scores


class Progress(NamedTuple):
    state: State
    stage: Array
    power: Array
    log_evidence: CompensatedSum
    failure: Array  # a verdict
    step: Array
    moves: Array  # between kept states
    correlation: Array
    sd: Array
    powers: Array
    acceptance: Array
    noise: Array  # one over the effective number of independent particles
    least_ess: Array


@dataclasses.dataclass(frozen=True)
class Tempering:
    program: TimelessProgram
    move: Move
    particles: int
    ess_threshold: float

    @property
    def length(self) -> int:
        return min(_CHAIN, max(math.isqrt(self.particles), 2))

    @property
    def chains(self) -> int:
        return -(-self.particles // self.length)

    def begin(self, counter: Counter) -> Progress:
        state = State(*self.program.draw(numbered(counter, self.chains * self.length).particle))  # type: ignore[arg-type]
        peak, unfilled = state.scores.verdict.max(), jnp.full(MOST_STAGES, jnp.nan)
        flat, size = state.scores.verdict.min() == peak, len(state.scores.verdict)
        return Progress(
            state,
            stage=jnp.int32(0),
            power=as_real(flat),
            log_evidence=CompensatedSum.of(jnp.where(flat, peak, 0.0)),
            failure=peak,
            step=jnp.full((), 2.0),
            moves=jnp.int32(2),
            correlation=jnp.zeros(()),
            sd=self._first_sd(state.record),
            powers=unfilled,
            acceptance=unfilled,
            noise=jnp.zeros(()),
            least_ess=as_real(size),
        )

    def _share(self, correlation: Array) -> Array:
        """Of a chain's states, the share that is as good as independent."""
        return jnp.maximum((1 - correlation) / (1 + correlation), 1 / self.length)

    def _first_sd(self, record: Record) -> Array:
        if not (coordinates := Coordinates([record])).count:
            return jnp.zeros((0, 1))
        return moves.spread(coordinates.position())

    def stage(self, counter: Counter, now: Progress) -> Progress:
        log_likelihood = verdict.sound_or_zero(now.state.scores.verdict)
        rise = lax.stop_gradient(largest_rise(log_likelihood, 1 - now.power, self.ess_threshold))
        power = jnp.where(rise < 1 - now.power, now.power + rise, 1.0)
        weights = Weights.from_log((power - now.power) * log_likelihood)

        scale = None
        if (coordinates := Coordinates([now.state.record])).count:
            distinct = weights.ess() * self._share(now.correlation)
            scale = Scale.of(coordinates.position(), weights.relative, distinct, now.sd)
        ancestors = resample(systematic, counter.fork("resample"), weights.relative, weights.total)
        offset = (counter.fork("offset").words()[0] % self.length).astype(np.int32)
        starts = inherit(now.state, ancestors.reshape(self.chains, self.length)[:, offset])

        chain = _Chains(self.program, self.move, scale, power, now.step)
        states, walk = chain.run(counter, starts, self.length, now.moves)
        acceptance = walk.chances / (now.moves * (self.length - 1))
        scores = states.scores
        correlation = jnp.maximum(*map(_autocorrelation, (scores.verdict, scores.tempered(power))))
        needed = now.moves * math.log(_CORRELATION) / jnp.log(jnp.clip(correlation, 0.01, 0.99))
        remembered = (now.noise + 1 / weights.ess()) * correlation ** (self.length - 1)
        noise = remembered + 1 / (len(ancestors) * self._share(correlation))
        return Progress(
            jax.tree.map(lambda x: x.reshape(self.chains * self.length, *x.shape[2:]), states),
            now.stage + 1,
            power,
            now.log_evidence.plus(weights.log_mean()),
            walk.failure,
            walk.step,
            jnp.clip(jnp.ceil(needed), 1, _MOST_MOVES).astype(np.int32),
            correlation,
            now.sd if scale is None else scale.sd,
            now.powers.at[now.stage].set(power),
            now.acceptance.at[now.stage].set(acceptance),
            noise,
            jnp.minimum(now.least_ess, jnp.minimum(weights.ess(), 1 / noise)),
        )


class _Walk(NamedTuple):
    state: State
    point: moves.Point | None  # whose `extra` is left out, since it is the state
    step: Array
    chances: Array
    failure: Array


@dataclasses.dataclass(frozen=True)
class _Chains:
    """Markov chains that leave the prior times a power of the likelihood invariant."""

    program: TimelessProgram
    move: Move
    scale: Scale | None
    power: Array
    step: Array

    def run(self, counter: Counter, first: State, length: int, gap: Array) -> tuple[State, _Walk]:
        """States with (length, chains) first, and how the walk ended."""

        def onward(walk: _Walk, number: Array) -> tuple[_Walk, State]:
            own = counter.fork("chain").fold(number)
            walk = lax.fori_loop(0, gap, lambda i, walk: self._sweep(own.fold(i), walk), walk)
            return walk, walk.state

        lasting = self.scale is not None and not self.program.needs_redraws
        point = self._begin(counter, first) if lasting else None
        begun = _Walk(first, point, self.step, jnp.zeros(()), jnp.zeros(()))
        last, later = lax.scan(onward, begun, jnp.arange(length - 1))
        states = jax.tree.map(lambda x, xs: jnp.concatenate([x[None], xs]), first, later)
        return states, last

    def _sweep(self, counter: Counter, walk: _Walk) -> _Walk:
        state, point, step, total, failure = walk
        if self.program.needs_redraws:
            state, chances, crowded = self._redraw(counter.fork("redraw"), state)
            failure = jnp.maximum(failure, crowded)
        if self.scale is not None:
            start = (point or self._begin(counter, state))._replace(extra=state)
            moved, chances = self._of(state).advance(counter, start, step)
            step = moves.adapted(self.move, step, chances.mean(), _GAIN)
            state, point = moved.extra, point and moved._replace(extra=None)
        return _Walk(state, point, step, total + chances.mean(), failure)

    def _begin(self, counter: Counter, state: State) -> moves.Point:
        position = Coordinates([state.record]).position()
        return self._of(state).begin(counter.fork("begin"), position)._replace(extra=None)

    def _of(self, state: State) -> moves.Chains:
        assert self.scale is not None
        coordinates = Coordinates([state.record])

        def log_density(position: Array) -> tuple[Array, State]:
            (record,) = coordinates.at(position)
            scores = self.program.score(record)
            return scores.tempered(self.power), State(record, scores)

        return moves.Chains(self.move, log_density, self.scale, jnp.isnan(coordinates.position()))

    def _redraw(self, counter: Counter, state: State) -> tuple[State, Array, Array]:
        """Propose some draws afresh from the program itself, which can change its structure.

        Each chain picks its own share of them, from about one draw to all (Wingate, Stuhlmüller
        and Goodman 2011, "Lightweight implementations of probabilistic programming languages").
        """
        batch = numbered(counter, len(state.scores.verdict))
        own = counter.at(lax.iota(np.uint32, len(state.scores.verdict)))

        def share(movable: bool) -> Array:
            count = self.program.count(movable) + 1.0
            return count ** -random.uniform(own.fork(f"share {movable}"))

        others = share(False)
        movables = jnp.where(random.uniform(own.fork("any")) < 0.5, share(True), 0.0)
        seeds: Any = state.record.seed
        if seeds is not None:
            renewed = random.uniform(own.fork("renew")) < others
            seeds = Batch.of(jnp.where(renewed, own.fork("seed").words()[0], seeds.stacked()))
        redraw = Redraw(batch, Batch.of(movables), Batch.of(others))  # type: ignore[arg-type]
        record, scores, log_ratio = self.program.redraw(state.record, seeds, redraw)

        log_ratio += self.power * (scores.verdict - state.scores.verdict)
        accepted, chances = moves.accept(own, scores.tempered(self.power), log_ratio)
        crowded = jnp.where(
            verdict.decode(scores.verdict)[0] == Status.NO_ROOM, scores.verdict, 0.0
        )
        return moves.either(accepted, State(record, scores), state), chances, crowded.max()


def largest_rise(
    log_likelihood: Array, most: Array, ess_threshold: float, log_weights: Any = 0.0
) -> Array:
    """The largest rise in the power that keeps this share of the survivors effective."""
    wanted = ess_threshold * (log_likelihood + log_weights > -jnp.inf).sum()
    below_best = log_likelihood - log_likelihood.max()

    def is_gentle(rise: Array) -> Array:
        weights = jnp.exp((logs := log_weights + rise * below_best) - logs.max())
        return jnp.square(weights.sum()) >= wanted * jnp.square(weights).sum()

    def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = jnp.sqrt(bounds[0]) * jnp.sqrt(bounds[1])
        gentle = is_gentle(middle)
        return jnp.where(gentle, middle, bounds[0]), jnp.where(gentle, bounds[1], middle)

    bounds = jnp.full((), _LEAST_RISE), most
    return lax.cond(is_gentle(most), lambda: most, lambda: lax.fori_loop(0, 11, halve, bounds)[0])


def _autocorrelation(series: Array) -> Array:
    """From one state of a chain to the next; 0 if all are equal to rounding."""
    jumps, spread = jnp.square(jnp.diff(series, axis=0)).mean(), series.var()
    varies = spread > jnp.square(16 * np.finfo(series.dtype).eps * abs(series).max())
    return jnp.where(varies, jnp.clip(1 - jumps / (2 * spread), 0.0, 1.0), 0.0)
