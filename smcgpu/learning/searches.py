"""The searches for a maximum of the likelihood. Each runs several starts as one batch."""

import abc
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

from smcgpu.compiler.particle import Row
from smcgpu.inference.population import Population
from smcgpu.inference.sweeps import Sweep
from smcgpu.inference.weighing import Weighing
from smcgpu.kernels.random import Counter
from smcgpu.kernels.resampling import inherit
from smcgpu.kernels.spreading import Spread
from smcgpu.learning.coordinates import Space
from smcgpu.learning.likelihood import Likelihood, Study, log_likelihood
from smcgpu.model import Model

SWARM, JITTER = "if2/swarm", "if2/jitter"

_AVERAGED = 0.25  # the last share of a noisy search, whose positions are averaged
_FIRST_WANDER, _LAST_WANDER = 0.7, 0.07  # how far iterated filtering strays over all rows


class Settings(NamedTuple):
    likelihood: Likelihood
    space: Space
    iterations: int
    optimiser: Any  # for a gradient search
    spread: Spread  # of the starts


class _Search(Sweep):
    label, unit = "fit", "step"
    averaged = _AVERAGED

    def __init__(self, settings: Settings, key: Array, study: Study, starts: Array) -> None:
        self.likelihood, self.space, self.iterations, self.optimiser, self.spread = settings
        self.counter, self.study, self.starts = Counter.from_key(key), study, starts
        self.items = self.numbers = jnp.arange(self.iterations, dtype=np.int32)
        self.params = self.likelihood.plan.stages.signature.params.fill(study.given.params)

    @abc.abstractmethod
    def first(self, position: Array) -> Any:
        """One start's state."""

    @abc.abstractmethod
    def step(
        self, state: Any, start: Array, number: Array, counter: Counter
    ) -> tuple[Any, Array, Array]:
        """Its next state, its position then, and a log likelihood."""

    def begin(self) -> tuple[Any, Array]:
        return jax.vmap(self.first)(self.starts), self.starts

    def advance(self, now: Any, number: Array, counter: Counter) -> tuple[Any, Array]:
        counters = jax.vmap(counter.fold)(jnp.arange(len(self.starts)))
        state, position, value = self.spread.map(self.step)(
            now[0], self.starts, jnp.broadcast_to(number, len(self.starts)), counters
        )
        counted = jnp.maximum(number + 1 - int(self.iterations * (1 - self.averaged)), 1)
        return (state, now[1] + (position - now[1]) / counted), value

    def finish(self, last: Any, outputs: Array) -> tuple[Array, Array]:
        """Where each start ended, and the trace of its log likelihood."""
        return self.spread.whole((last[1], outputs.T))

    def loss(self, position: Array, counter: Counter) -> Array:
        values = self.space.values(self.params, position)
        return -log_likelihood(self.likelihood.filter(self.study, values, counter).whole())


class Ascent(_Search):
    """With any optax optimiser. A step to where the data is impossible is taken back."""

    def first(self, position: Array) -> Any:
        return position, position, self.optimiser.init(position)

    def step(
        self, state: Any, start: Array, number: Array, counter: Counter
    ) -> tuple[Any, Array, Array]:
        position, last_good, inner = state
        loss, slope = jax.value_and_grad(self.loss)(position, counter)
        change, later = self.optimiser.update(slope, inner, position)
        sound = jnp.isfinite(loss) & jnp.isfinite(slope).all()
        onward = (position + change, position, later)
        back = ((position + last_good) / 2, last_good, inner)
        state = jax.tree.map(functools.partial(jnp.where, sound), onward, back)
        return state, state[1], -loss


class QuasiNewton(_Search):
    """L-BFGS, for an exact likelihood."""

    averaged = 0.0

    def first(self, position: Array) -> Any:
        return position, self.optimiser.init(position)

    def step(
        self, state: Any, start: Array, number: Array, counter: Counter
    ) -> tuple[Any, Array, Array]:
        (position, inner), loss_at = state, functools.partial(self.loss, counter=counter)
        loss, slope = jax.value_and_grad(loss_at)(position)
        change, later = self.optimiser.update(
            slope, inner, position, value=loss, grad=slope, value_fn=loss_at
        )
        rounding = 4 * np.finfo(loss.dtype).eps * abs(loss)
        better = loss_at(position + change) <= loss + rounding
        state = jax.tree.map(
            functools.partial(jnp.where, better), (position + change, later), self.first(position)
        )
        return state, state[0], -loss


class Iterated(_Search):
    """IF2 (Ionides et al. 2015), whose likelihood is that of the model that `perturbed` makes."""

    averaged = 0.4

    def first(self, position: Array) -> Array:
        return jnp.broadcast_to(position, (self.likelihood.size, len(position)))

    def step(
        self, state: Array, start: Array, number: Array, counter: Counter
    ) -> tuple[Any, Array, Array]:
        size = self.likelihood.size
        wander = _FIRST_WANDER * (_LAST_WANDER / _FIRST_WANDER) ** (number / self.iterations)
        wander *= self.space.scales(self.params, start)
        jitter = jnp.stack([wander / 2, wander / len(self.study.rows.number) ** 0.5])
        given = self.likelihood.given(self.study, {SWARM: state, JITTER: jitter})
        sweep = _Wandering(self.likelihood, counter, given, self.study.rows)
        last, centre = sweep.whole()
        chosen = sweep.loop.ancestors(last.weights.spread(size), counter.fork("swarm"))
        swarm, sound = inherit(_positions(last).stacked(), chosen), log_likelihood(last) > -jnp.inf
        swarm, centre = jnp.where(sound, swarm, state), jnp.where(sound, centre, state.mean(0))
        return swarm, centre, log_likelihood(last)


class _Wandering(Weighing):
    """It also gives the swarm's mean over all rows. That at the last would favour the late data."""

    def advance(self, now: Population, row: Row, counter: Counter) -> tuple[Population, Any]:
        now = super().advance(now, row, counter)[0]
        weights, positions = now.weights.spread(self.loop.program.size), _positions(now)
        return now, positions.join([weights.moments(part)[0] for part in positions.parts])

    def finish(self, last: Population, outputs: Any) -> Any:
        return last, outputs.mean(0)


def _positions(population: Population) -> Any:
    return population.particles.arrays[0]


@functools.lru_cache(maxsize=2)
def perturbed(model: Model, space: Space) -> Model:
    """The model with its free parameters in the state, where they take a random walk."""

    def drawn(name: str, distribution: Any) -> Array:
        return numpyro.sample(f"if2/{name}", distribution, infer={"delay": False})

    def run(function: Any, params: Any, position: Array, *arguments: Any) -> Any:
        own = params | space.values(params, position)

        def known(kinds: tuple[str, ...]) -> Any:
            return numpyro.handlers.substitute(
                substitute_fn=lambda site: own.get(site["name"]) if site["type"] in kinds else None
            )

        with numpyro.handlers.block(), known(("sample", "param")):
            derived = model.prior() if model.prior else {}
        with known(("param",)):
            return position, function(own | dict(derived), *arguments)

    def init(params: Any) -> Any:
        swarm = params[SWARM]
        member = jnp.minimum(
            drawn("member", dist.Uniform(0, len(swarm))).astype(int), len(swarm) - 1
        )
        return run(
            model.init, params, drawn("first", dist.Normal(swarm[member], params[JITTER][0]))
        )

    def step(params: Any, state: Any, inputs: Any) -> Any:
        position = drawn("position", dist.Normal(state[0], params[JITTER][1]))
        return run(model.step, params, position, state[1], inputs)

    return Model(init, step, max_iterations=model.max_iterations)
