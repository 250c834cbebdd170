"""Evaluate a distribution as a site does, without compiling a filter for it."""

import jax
import jax.numpy as jnp

from smcgpu.compiler import verdict
from smcgpu.compiler.evaluation import Evaluator, Observation, Run
from smcgpu.compiler.families import read_family
from smcgpu.compiler.site import Operands, Role, Site
from smcgpu.compiler.tracing import recording
from smcgpu.kernels.numerics import as_real, real_type
from tests.support import counter


def run_unoptimized(function, *arguments):
    """For a program that runs once on a few values, so that compiling it takes most of the time."""
    options = {"xla_backend_optimization_level": 0}
    return jax.device_get(jax.jit(function, compiler_options=options)(*arguments))


def observe_value(build_distribution, value):
    """One particle's log weight, and the status of a run in which every particle is like it."""
    with recording({}):
        distribution = build_distribution()
        family, parameters = read_family(distribution, distribution.batch_shape)
    site = Site("y", "", Role.SAMPLE, distribution.shape(), real_type(), family)
    evaluator = Evaluator(Run({site: "y"}, {site: False}), counter(), jnp.zeros(()))
    evaluator.visit(site, Operands(parameters), Observation(as_real(value), None), False)
    result = evaluator.ledger.verdict()
    is_fault = verdict.failed(result) & ~verdict.is_dead(result)
    return jnp.where(is_fault, jnp.nan, verdict.log_weight(result)), verdict.decode(result)[0]


def draw_values(build_distribution, count):
    with recording({}):
        distribution = build_distribution()
        family, parameters = read_family(distribution, distribution.batch_shape)
    return jax.vmap(
        lambda index: family.draw(counter().at(index), distribution.shape(), *parameters)
    )(jnp.arange(count))
