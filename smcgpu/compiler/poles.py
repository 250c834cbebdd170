"""Where `params` can put a probability, a rate or a variance on the boundary of its domain.

A one-sided derivative there includes terms of the form 0 * inf, such as that of a path whose
probability is zero but is about to grow. No rule computes those, so the derivative is made NaN.
A value that stays on the boundary as the parameter moves, as `phi * z` does at z = 0, has a partial
derivative of zero, which removes the NaN.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from smcgpu.compiler import primitives
from smcgpu.compiler.families import discrete
from smcgpu.compiler.graph import Graph, Operation
from smcgpu.compiler.site import Site, site_of
from smcgpu.kernels.strong_zeros import mark_pole

_PRIMITIVE_POLES = {"cbrt": 0.0, "log": 0.0, "log1p": -1.0, "sqrt": 0.0}
# The values of a family's last parameter at which some outcome becomes impossible.
_FAMILY_POLES = {
    discrete.BERNOULLI: (0.0, 1.0),
    discrete.BINOMIAL: (0.0, 1.0),
    discrete.CATEGORICAL: (0.0,),
    discrete.GEOMETRIC: (1.0,),
    discrete.MULTINOMIAL: (0.0,),
    discrete.NEGATIVE_BINOMIAL: (0.0,),
    discrete.NEGATIVE_BINOMIAL_PROBS: (0.0,),
    discrete.POISSON: (0.0,),
}


class Pole(NamedTuple):
    operand_index: int
    values: tuple[float, ...]


def find_poles(
    graph: Graph, parameter_count: int, observed: Collection[Site]
) -> dict[Operation, Pole]:
    """Return the poles of a stage whose first `parameter_count` inputs are `params`."""
    site_values = [v for op in graph.operations if site_of(op) for v in op.outputs]
    varying = graph.downstream_of([*graph.inputs[parameter_count:], *site_values])
    poles = {}
    for operation in graph.operations:
        site = site_of(operation)
        if site is None:
            if varying.isdisjoint(operation.inputs) and (values := _get_poles(graph, operation)):
                poles[operation] = Pole(0, values)
        elif site.family in _FAMILY_POLES:
            indices: Any = site.operands(range(len(operation.inputs))).parameters
            # An impossible observation has a derivative only if other paths explain the data.
            if site not in observed or operation.inputs[indices[-1]] in varying:
                poles[operation] = Pole(indices[-1], _FAMILY_POLES[site.family])
    return poles


def mark_poles(
    poles: Mapping[Operation, Pole],
    operation: Operation,
    operands: Sequence[Any],
    params: Sequence[Array],
) -> Sequence[Any]:
    """Return `operands`, with a derivative of NaN at a pole of `operation`."""
    if (pole := poles.get(operation)) is None:
        return operands
    is_enabled: Any = True
    if site := site_of(operation):
        # Rounding alone can make a probability 0 or 1, so a parameter must be exactly 0 or 1 too.
        # The zeros of a transition matrix are taken to be structural.
        is_vector = site.family is not None and site.family.ranks
        candidates = [x for x in params if _is_float(x) and (x.size == 1 or not is_vector)]
        if not candidates:
            return operands
        is_enabled = _is_differentiated_at_zero_or_one(candidates)

    def mark_leaf(leaf: Any) -> Any:
        if not _is_float(leaf):
            return leaf
        marked = jnp.where(is_enabled, leaf, lax.stop_gradient(leaf))
        for value in pole.values:
            marked = mark_pole(marked, value)
        return jnp.where(is_enabled, marked, leaf)

    index = pole.operand_index
    return [*operands[:index], jax.tree.map(mark_leaf, operands[index]), *operands[index + 1 :]]


def _get_poles(graph: Graph, operation: Operation) -> tuple[float, ...]:
    if operation.name == "pow":
        exponent = primitives.known(graph, operation.inputs[1])
        return (0.0,) if exponent is not None and ((exponent > 0) & (exponent < 1)).all() else ()
    return (_PRIMITIVE_POLES[operation.name],) if operation.name in _PRIMITIVE_POLES else ()


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.floating)


@jax.custom_jvp
def _is_differentiated_at_zero_or_one(params: list[Array]) -> Array:
    """Return False, unless it is differentiated by an array that has an element of 0 or 1."""
    return _has_zero_or_one(params) & False  # the dependence makes `vmap` batch both rules alike


def _compute_flag_jvp(primals: tuple[list[Array]], tangents: tuple[list[Any]]) -> tuple[Array, Any]:
    pairs = zip(primals[0], tangents[0], strict=True)
    perturbed = [x for x, tangent in pairs if type(tangent) is not SymbolicZero]
    flag = _has_zero_or_one(perturbed) | _is_differentiated_at_zero_or_one(*primals)
    return flag, SymbolicZero(jax.typeof(flag).to_tangent_aval())


_is_differentiated_at_zero_or_one.defjvp(_compute_flag_jvp, symbolic_zeros=True)


def _has_zero_or_one(arrays: Sequence[Array]) -> Array:
    return jnp.array([False, *(((x == 0) | (x == 1)).any() for x in arrays)]).any()
