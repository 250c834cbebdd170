"""The values of sites that are wanted only as output, worked out without changing any belief."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from smcgpu.compiler import eager
from smcgpu.compiler.beliefs.gaussian import Affine, apply_linear
from smcgpu.compiler.beliefs.knowledge import Summary
from smcgpu.compiler.beliefs.values import Formed
from smcgpu.compiler.dependence import PRODUCTS, linear_operands
from smcgpu.compiler.evaluation import Evaluator
from smcgpu.compiler.execution import Execution
from smcgpu.compiler.graph import Graph, Operation, Variable
from smcgpu.compiler.site import Role, named_values, site_of


def read_out(
    execution: Execution, graph: Graph, names: Collection[str], with_draws: bool
) -> dict[str, Summary]:
    """Summaries of the named sites of `graph`: in closed form if there is one, or by a guess."""
    schedule, knowledge, evaluator = execution.schedule, execution.knowledge, execution.evaluator
    aside = Evaluator(evaluator.run._replace(weighted=False), knowledge.counter, jnp.zeros(()))
    wanted = {name: value for name, value in named_values(graph).items() if name in names}

    def is_complete(variable: Variable) -> bool:
        """The schedule leaves out the elements that it does not use."""
        maker = graph.makers.get(variable)
        whole = (
            maker is None or site_of(maker) is not None or schedule.dependence.used(variable).all()
        )
        return bool(whole) and variable in execution.values

    missing = tuple(
        op
        for op in graph.operations
        if not all(map(is_complete, op.outputs[:1] if site_of(op) else op.outputs))
    )
    needed = dataclasses.replace(graph, operations=missing, outputs=tuple(wanted.values())).pruned()
    values: dict[Variable, Any] = {}

    def read(variable: Variable) -> Any:
        return (
            values[variable]
            if variable in values
            else execution.read(variable, schedule.held(variable))
        )

    for operation in needed.operations:
        inputs, site = list(map(read, operation.inputs)), site_of(operation)
        if site and site.role in (Role.DETERMINISTIC, Role.WHOLE):
            results: Sequence[Any] = [
                x if isinstance(x, tuple) else jnp.broadcast_to(x, site.shape) for x in inputs
            ]
        elif site:
            guesses = list(map(knowledge.guess, inputs))
            results = eager.apply(operation, guesses, aside, execution.data, needed.used)
        else:
            results = _in_closed_form(operation, inputs) or list(
                operation.apply(*map(knowledge.guess, inputs))
            )
        values.update(zip(operation.outputs, results, strict=True))
    return {name: knowledge.summary(read(value), with_draws) for name, value in wanted.items()}


def sources(graph: Graph, names: Collection[str]) -> set[Variable]:
    """The variables that the named sites' values are made from."""
    outputs = tuple(value for name, value in named_values(graph).items() if name in names)
    return dataclasses.replace(graph, outputs=outputs).pruned().used


def _in_closed_form(operation: Operation, inputs: Sequence[Any]) -> list[Any] | None:
    """A linear operation within a single block."""
    symbolic = [i for i, x in enumerate(inputs) if isinstance(x, Affine | Formed)]
    if not symbolic or not set(symbolic) <= set(linear_operands(operation)):
        return None
    beliefs = {getattr(inputs[i], "belief", None) for i in symbolic}
    belief = beliefs.pop()
    if (
        beliefs
        or belief is None
        or belief.cluster.count > 1
        or (operation.name in PRODUCTS and len(symbolic) > 1)
    ):
        return None
    return [
        Affine(offset, slopes, belief, np.zeros(offset.size, int), np.ones(offset.size, bool))
        for offset, slopes in apply_linear(operation, inputs)
    ]
