"""A model's unknown parameters as one unconstrained vector, and their prior density."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from smcgpu.compiler import eager, verdict
from smcgpu.compiler.caches import cache_per_program
from smcgpu.compiler.evaluation import Evaluator, Run
from smcgpu.compiler.graph import Graph
from smcgpu.compiler.site import Role, all_sites
from smcgpu.compiler.stages import Stages, is_latent
from smcgpu.compiler.tape import Key, Script, Tape, log_density_of, values_of
from smcgpu.compiler.vectorised import COUNTER
from smcgpu.errors import ModelError
from smcgpu.kernels import random
from smcgpu.kernels.numerics import as_real
from smcgpu.kernels.random import Counter


class Candidate(NamedTuple):
    values: dict[str, Array]  # of the unknown sites
    carried: list[Array]  # all that a particle would carry of `prior`
    log_prior: Array  # of the position. Factors are left to the filter, which runs `prior` too


class Prior:
    """A whole number is the floor of its coordinate, so that one kind of move serves for all."""

    def __init__(self, stages: Stages, params: Sequence[Array]) -> None:
        self.stages, self.params = stages, params
        self._shapes = _taped_shapes(stages)
        labels = {key.label for key in self._shapes}
        for site in all_sites(_graph_of_prior(stages)):
            unknown = is_latent(site) or site.role is Role.KEY
            if unknown and (site.is_masked or stages.labels[site] not in labels):
                raise ModelError(
                    f"The unknown {site} cannot be inferred by this method, which needs each to "
                    "have a density, and to be outside branches, masks and while loops."
                )
        self.size = sum(each.size for each in self._shapes.values())
        self.is_real = all(key.movable for key in self._shapes)

    def draw(self, counter: Counter) -> Array:
        def coordinates(key: Key, value: Array) -> Array:
            within = 0.0 if key.movable else random.uniform(counter.fork(key.label), value.shape)
            return (as_real(value) + within).ravel()

        values = values_of(_run(self.stages, self.params, counter, None)[1].entries)
        return jnp.concatenate([jnp.zeros(0), *(coordinates(k, values[k]) for k in self._shapes)])

    def at(self, position: Array) -> Candidate:
        ends = itertools.accumulate(each.size for each in self._shapes.values())
        values = {}
        for (key, like), end in zip(self._shapes.items(), ends, strict=True):
            part = position[end - like.size : end].reshape(like.shape)
            values[key] = part if key.movable else jnp.floor(part).astype(like.dtype)
        carried, tape, weight = _run(
            self.stages, self.params, Counter(*jnp.zeros(3, np.uint32)), Script(values)
        )
        log_prior = jnp.where(verdict.failed(weight), -jnp.inf, log_density_of(tape.entries))
        state: list[Any] = [None] * len(jax.tree.leaves(self.stages.state))
        return Candidate(self.stages.unknowns_of([*state, *carried]), carried, log_prior)


def _run(
    stages: Stages, params: Sequence[Array], counter: Counter, script: Script | None
) -> tuple[list[Array], Tape, Array]:
    tape = Tape(script)
    evaluator = Evaluator(Run(stages.labels, {}, False, True), counter, jnp.zeros(()), tape)
    carried = eager.run(_graph_of_prior(stages), params, evaluator, {})
    return list(map(jnp.asarray, carried)), tape, evaluator.ledger.verdict()


@cache_per_program
def _taped_shapes(stages: Stages) -> dict[Key, Any]:
    def values(params: Sequence[Array], counter: Counter) -> dict[Key, Array]:
        return values_of(_run(stages, params, counter, None)[1].entries)

    return jax.eval_shape(values, stages.signature.params.shapes(), COUNTER)


@cache_per_program
def _graph_of_prior(stages: Stages) -> Graph:
    outputs = stages.start.outputs[len(jax.tree.leaves(stages.state)) :]
    return dataclasses.replace(stages.start, outputs=outputs).pruned()
