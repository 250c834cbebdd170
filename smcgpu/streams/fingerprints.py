"""Tell the model of a saved stream from another.

It is identified by its traced program. A few draws with their densities and states are stored too:
they locate a difference, and are all that a file of version 1 has.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from smcgpu.compiler.batching import Batch
from smcgpu.compiler.caches import cache_per_program
from smcgpu.compiler.digests import Hasher
from smcgpu.compiler.identity import Identity
from smcgpu.compiler.particle import Given, ParticleModel, Row
from smcgpu.compiler.plan import Plan, Purpose
from smcgpu.compiler.planning import Observed, plan
from smcgpu.compiler.site import weighs
from smcgpu.compiler.stages import Stages, trace_stages
from smcgpu.compiler.tape import Script, values_of
from smcgpu.compiler.vectorised import for_each, numbered, stacked
from smcgpu.errors import ModelError
from smcgpu.inference.ending import Recipe
from smcgpu.kernels.numerics import real_type
from smcgpu.kernels.random import Counter
from smcgpu.model import Model

_PARTICLES = 8
_STAGES = ("start", "first row", "second row")  # a state that starts at 0 can hide a coefficient

Arrays = Mapping[str, Any]


def take(fitted: Plan, given: Given, row: Row) -> dict[str, Any]:
    probe = _compile_probe(fitted)
    draws = jax.device_get(probe(given, row, None))
    return {
        "draws": draws,
        "effects": jax.device_get(probe(given, row, draws)),
        "identity": tuple(_identify(fitted, given)),
    }


def check(fitted: Plan, given: Given, row: Row, stored: dict[str, Any]) -> None:
    """Raise `ModelError` with the first difference."""
    if "identity" not in stored:
        _compare_draws(fitted, given, row, stored)
        return
    identity = _identify(fitted, given)
    is_match = identity.matches(Identity(*stored["identity"]))
    if not is_match or not identity.is_complete:
        _compare_draws(fitted, given, row, stored)
    if not is_match:
        raise ModelError(
            "an operation, a constant or a value in params differs. If the model was only "
            "rewritten, or JAX was upgraded, pass check_program=False"
        )


def check_unedited(model: Model, fitted: Plan) -> None:
    """Raise `ModelError` if `model` no longer traces to the program of `fitted`."""
    recipe, original = Recipe.of(fitted), fitted.stages.unguided.identity
    current = trace_stages(model, recipe.params, recipe.inputs, real_type() == np.float64)
    if not isinstance(current, Stages) or not current.identity.matches(original):
        raise ModelError(
            "This row needs a new plan, but a global, closure, object or file that the model reads "
            "has changed since the stream's first row. Restore it, or start a new Stream."
        )


def _identify(fitted: Plan, given: Given) -> Identity:
    pruned, digest = _prune_outputs(stages := fitted.stages.unguided)
    identity = stages.identity._replace(program=digest)
    return identity.bind_values(pruned.select_used_params(given.params))


@cache_per_program
def _prune_outputs(stages: Stages) -> tuple[Stages, str]:
    """The stages without deterministic sites, on which no particle depends, and their digest."""
    start, step = (graph.pruned(weighs) for graph in (stages.start, stages.step))
    pruned = dataclasses.replace(stages, start=start, step=step)
    return pruned, pruned.compute_digest(Hasher())


def _compare_draws(fitted: Plan, given: Given, row: Row, stored: dict[str, Arrays]) -> None:
    probe = _compile_probe(fitted)
    own = jax.eval_shape(lambda: probe(given, row, None))
    _check_names(stored["draws"], own)
    effects = jax.device_get(probe(given, row, stored["draws"]))
    _check_names(stored["effects"], effects)
    for name in sorted(effects, key=lambda name: (name.startswith("the"), name)):
        close = np.isclose(effects[name], stored["effects"][name], 2e-4, 1e-6, equal_nan=True)
        # On other hardware, rounding may tip a few particles over a threshold.
        if close.reshape(_PARTICLES, -1).all(1).sum() < _PARTICLES - 2:
            raise ModelError(f"{name} differs")


def _check_names(stored: Arrays, own: Arrays) -> None:
    for name in sorted(stored.keys() | own.keys()):
        if name not in stored or name not in own or stored[name].shape != own[name].shape:
            raise ModelError(f"{name} is not in both, with one shape")


@cache_per_program
def _compile_probe(fitted: Plan) -> Callable[..., dict[str, Array]]:
    return jax.jit(functools.partial(_probe, fitted))


def _probe(fitted: Plan, given: Given, row: Row, draws: Arrays | None) -> dict[str, Array]:
    """Some draws or, given those, their effects."""
    # A user's own distribution may have no sampler, so it stays observed.
    facts = [Observed(*each) for each in fitted.observed.items() if each[0].family.opaque]  # type: ignore[union-attr]
    model = ParticleModel(plan(fitted.stages.unguided, tuple(facts), False, Purpose.MOVES))

    def run(given: Given, row: Row, counter: Counter, draws: Arrays | None) -> dict[str, Array]:
        found: dict[str, Array] = {}
        carry = None
        for stage in _STAGES:

            def outcome(script: Script | None, carry: Any = carry, stage: str = stage) -> Any:
                if carry is None:
                    return model.start(given, counter.fork(stage), script)
                return model.step(given, carry, jnp.zeros(()), counter.fork(stage), row, script)

            made = outcome(None)
            names = {key: f"site {key.label!r} in the {stage}" for key in made.entries}
            if draws is None:
                found |= {names[key]: value for key, value in values_of(made.entries).items()}
            else:
                made = outcome(Script({key: draws[name] for key, name in names.items()}))
                found |= {
                    names[key]: entry.log_density.sum() for key, entry in made.entries.items()
                }
                found[f"the weight of the {stage}"] = made.verdict
                pairs = zip(made.carry.arrays, fitted.stages.step.outputs, strict=True)
                sums = [x.astype(float).sum() for x, variable in pairs if variable.is_numeric]
                found[f"the state after the {stage}"] = jnp.array(sums, float)
            carry = made.carry
        return found

    counter = numbered(Counter.from_key(jnp.zeros(2, np.uint32)), _PARTICLES)
    batches = draws and {name: Batch([x], x.shape[1:], False) for name, x in draws.items()}
    return stacked(for_each(run, given, row, counter, batches), _PARTICLES)
