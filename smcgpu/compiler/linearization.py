"""Differentiate a graph with strong zeros, so that a value without effect cannot make a NaN.

JAX linearizes the graph, and each product of a tangent and a partial derivative in the linear part
is replaced by `scale_tangent`. That covers every elementwise primitive and custom derivative rule.
The code of a call that is not differentiated is unchanged.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from smcgpu.compiler.graph import Graph, Loop, Operation, trace
from smcgpu.kernels.strong_zeros import scale_tangent


def run_with_strong_zeros(
    run_graph: Callable[[Graph, list[Any]], Any], graph: Graph, arguments: Sequence[Any]
) -> Any:
    """Return `run_graph(graph, arguments)`. `run_graph` must close over no traced array."""
    graph, constants = graph.opened()
    leaves, structure = jax.tree.flatten([*constants, *arguments])
    traced_indices = [i for i, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)]
    static_leaves = _replace_items(leaves, traced_indices, [None] * len(traced_indices))

    def run_traced(traced_leaves: list[Array]) -> Any:
        all_leaves = _replace_items(static_leaves, traced_indices, traced_leaves)
        return run_graph(graph, jax.tree.unflatten(structure, all_leaves))

    differentiable = jax.custom_jvp(run_traced)
    differentiable.defjvp(functools.partial(_compute_jvp, run_traced), symbolic_zeros=True)
    return differentiable([leaves[index] for index in traced_indices])


def _compute_jvp(
    function: Callable[[list[Array]], Any], primals: tuple[list[Array]], tangents: tuple[list[Any]]
) -> tuple[Any, Any]:
    indices = [i for i, tangent in enumerate(tangents[0]) if type(tangent) is not SymbolicZero]
    input_tangents = [tangents[0][index] for index in indices]

    def run_perturbed(*perturbed: Array) -> tuple[list[Array], Any]:
        outputs = jax.tree.map(
            jnp.asarray, function(_replace_items(primals[0], indices, perturbed))
        )
        return list(filter(_is_inexact, jax.tree.leaves(outputs))), outputs

    _, linear_map, outputs = jax.linearize(
        run_perturbed, *(primals[0][index] for index in indices), has_aux=True
    )
    linear_graph = trace(linear_map, *input_tangents)[0].pruned()
    values = _evaluate_linear(linear_graph, [True] * len(indices), *input_tangents)
    linear_variables = linear_graph.downstream_of(linear_graph.inputs)
    output_tangents = iter(zip(linear_graph.outputs, values, strict=True))

    def take_tangent(output: Array) -> Any:
        variable, tangent = next(output_tangents) if _is_inexact(output) else (None, None)
        if variable in linear_variables:
            return tangent
        return SymbolicZero(jax.typeof(output).to_tangent_aval())

    return outputs, jax.tree.map(take_tangent, outputs)


def _evaluate_linear(graph: Graph, is_tangent: Sequence[bool], *arguments: Any) -> list[Array]:
    """Evaluate a graph that is linear in the arguments for which `is_tangent` is true."""
    tangents = graph.downstream_of(v for v, on in zip(graph.inputs, is_tangent, strict=True) if on)

    def apply_operation(operation: Operation, *operands: Any) -> Sequence[Array]:
        flags = [variable in tangents for variable in operation.inputs]
        return (_apply_linear(operation, flags, operands) if any(flags) else None) or (
            operation.apply(*operands)
        )

    return graph.evaluate(arguments, apply_operation)


def _apply_linear(
    operation: Operation, is_tangent: list[bool], operands: Sequence[Any]
) -> Sequence[Array] | None:
    """Return the outputs with strong zeros, or None if the operation needs no change."""
    if operation.name in ("mul", "div") and sum(is_tangent) == 1:
        tangent, factor = operands if is_tangent[0] else operands[::-1]
        (output,) = operation.outputs
        if _is_finite_nonzero_constant(factor) or tangent.dtype != output.dtype:
            return None
        tangent = jnp.broadcast_to(tangent, output.shape)
        return [scale_tangent(tangent, factor, divide=operation.name == "div")]
    if operation.name == "dot_general":
        # A non-finite factor makes the product non-finite, so that it matters only if unused.
        pairs = zip(operands, is_tangent, strict=True)
        return operation.apply(*(x if on else jnp.where(jnp.isfinite(x), x, 0) for x, on in pairs))
    if loop := operation.loop():
        return None if loop.test else _scan_linear(loop, is_tangent, operands)
    if branches := operation.branches():
        functions = [functools.partial(_evaluate_linear, g, is_tangent[1:]) for g in branches]
        return lax.switch(operands[0], functions, *operands[1:])
    if bodies := operation.bodies():
        return jax.checkpoint(functools.partial(_evaluate_linear, bodies[0], is_tangent))(*operands)
    return None


def _scan_linear(loop: Loop, is_tangent: list[bool], operands: Sequence[Any]) -> list[Array]:
    fixed_flags, carried_flags, scanned_flags = loop.split(is_tangent)
    while True:  # a carried value that starts at zero may become a tangent in a later iteration
        flags = [*fixed_flags, *carried_flags, *scanned_flags]
        sources = [v for v, on in zip(loop.body.inputs, flags, strict=True) if on]
        tangents = loop.body.downstream_of(sources)
        pairs = zip(carried_flags, loop.body.outputs, strict=False)
        if (widened := [on or output in tangents for on, output in pairs]) == carried_flags:
            break
        carried_flags = widened
    fixed, initial, scanned = loop.split(operands)

    def run_iteration(carried: list[Array], slices: list[Array]) -> tuple[list[Array], list[Array]]:
        outputs = _evaluate_linear(loop.body, flags, *fixed, *carried, *slices)
        return outputs[: loop.carried], outputs[loop.carried :]

    final, stacked = lax.scan(run_iteration, initial, scanned, loop.length, loop.reverse)
    return [*final, *stacked]


def _is_finite_nonzero_constant(value: Any) -> bool:
    if isinstance(value, jax.Array):
        return False
    return bool(np.isfinite(value).all() and np.all(value))


def _is_inexact(value: Array) -> bool:
    return jnp.issubdtype(value.dtype, jnp.inexact)


def _replace_items(
    items: Sequence[Any], indices: Sequence[int], values: Sequence[Any]
) -> list[Any]:
    replacements = dict(zip(indices, values, strict=True))
    return [replacements.get(index, item) for index, item in enumerate(items)]
