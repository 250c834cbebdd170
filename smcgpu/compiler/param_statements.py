"""The values of `numpyro.param` statements, which are constant for a run."""

import dataclasses
import zlib
from collections.abc import Mapping
from typing import Any

import jax
from jax import Array
from numpyro import handlers

from smcgpu.compiler.graph import Graph
from smcgpu.compiler.site import Operands, Role, Site, site_of, sites_in
from smcgpu.errors import ModelError

MODULE_SUFFIX = "$params"  # NumPyro's name for the weights of `module`, `flax_module` and the like


class ParamResolver:
    """Resolves the `param` statements of one traced function.

    Args:
        params: The user's values, which replace the initial ones.
        names: Receives the name of each statement.
    """

    def __init__(self, params: Mapping[str, Any], names: set[str]) -> None:
        self.params, self.names = params, names
        # A module asks for its weights, finds none, initializes them with `prng_key`, and then
        # declares them. This is its name between the two `param` statements.
        self.uninitialized_module: str | None = None

    def resolve_value(self, msg: dict[str, Any]) -> Any:
        name, value = msg["name"], msg["value"]
        self.names.add(name)
        if name in self.params:
            value = self.params[name]
        elif value is None:
            key = create_param_key(name)
            with jax.ensure_compile_time_eval(), handlers.block(), handlers.seed(rng_seed=key):
                value = msg["fn"](*msg["args"], **msg["kwargs"])
        self.uninitialized_module = name if value is None and name.endswith(MODULE_SUFFIX) else None
        return value


def mark_initial_value(label: str, line: str, value: Any) -> None:
    """Record the traced arrays of `value` for `check_initial_values`."""
    for index, leaf in enumerate(jax.tree.leaves(value)):
        if isinstance(leaf, jax.core.Tracer):
            Site(f"{label} {index}", line, Role.PARAM, (), bool).bind(Operands(value=leaf))


def check_initial_values(graph: Graph) -> Graph:
    """Refuse an initial value that depends on `prng_key`, and return `graph` without the marks."""
    keys = [value for site, value in sites_in(graph).items() if site.role is Role.KEY]
    random_variables, operations = graph.downstream_of(keys), []
    for operation in graph.operations:
        if (site := site_of(operation)) is None or site.role is not Role.PARAM:
            operations.append(operation)
        elif operation.inputs[0] in random_variables:
            raise ModelError(
                f"The initial value of the param at {site.line} depends on numpyro.prng_key(), "
                "which differs for each particle and row. Pass a function of a key instead, as in "
                'numpyro.param("weight", lambda key: jax.random.normal(key)).'
            )
    return dataclasses.replace(graph, operations=tuple(operations))


def create_param_key(name: str) -> Array:
    """The key that initializes the parameter `name`, equal in every particle, row and function."""
    with jax.ensure_compile_time_eval():
        return jax.random.key(zlib.crc32(name.encode()) >> 1, impl="threefry2x32")
