"""The primitives whose outputs are continuous in their floating-point operands.

Any other primitive is taken to be discontinuous in all of them. That costs a gradient estimate
variance, or makes differentiation raise, but never biases it.
"""

import dataclasses

import jax
import numpy as np

from smcgpu.compiler import primitives
from smcgpu.compiler.graph import Graph, Operation, Variable
from smcgpu.compiler.site import site_of

_SMOOTH = """
    acos acosh add add_any asin asinh atan atanh bessel_i0e bessel_i1e broadcast_in_dim cbrt
    cholesky cholesky_update complex concatenate conj conv_general_dilated convert_element_type copy
    cos cosh cumlogsumexp cumprod cumsum device_put digamma div dot_general dynamic_slice
    dynamic_update_slice eig eigh erf erf_inv erfc exp exp2 expm1 fft fma fmuladd gather igamma
    igammac imag integer_pow lgamma log log1p log2 logistic mul name neg nextafter one_minus_square
    optimization_barrier pad polygamma polynomial pow qr real reduce_prod reduce_sum
    reduce_window_sum regularized_incomplete_beta reshape rev rsqrt scatter-add scatter-mul
    scatter-sub sharding_constraint sin sinh slice split sqrt square squeeze stack stop_gradient sub
    svd tan tanh tile transpose triangular_solve tridiagonal_solve unstack zeta
    custom_linear_solve cpu_stage
"""
# Continuous, but constant or equal to an operand on whole regions. A function with a custom
# derivative rule, such as `relu`, is taken at its word.
_PIECEWISE = """
    abs clamp cummax cummin custom_jvp_call custom_vjp_call max min reduce_max reduce_min
    reduce_window_max reduce_window_min scatter-max scatter-min select_n sort top_k
"""
_SMOOTH_NAMES = frozenset(_SMOOTH.split())
_CONTINUOUS = _SMOOTH_NAMES | frozenset(_PIECEWISE.split())
# Their integer or boolean outputs change only on a set of probability zero, or cancel in a solve.
_ALMOST_SURELY_CONSTANT = ("is_finite", "lu")
_INEQUALITIES = ("ge", "gt", "le", "lt")
_JOIN_TOLERANCE = 1e-6


def is_inexact(variable: Variable) -> bool:
    return variable.is_numeric and variable.dtype.kind in "fc"


def is_smooth(operation: Operation) -> bool:
    """Return whether a continuous distribution of its operands gives its outputs no atoms."""
    is_assignment = operation.name == "scatter" and operation.params["update_jaxpr"] is None
    return operation.name in _SMOOTH_NAMES or is_assignment


def find_discontinuous_operands(
    graph: Graph, operation: Operation, *, has_atoms: bool
) -> tuple[Variable, ...]:
    """Return the operands in which an operation without a body is not known to be continuous.

    `has_atoms` is whether an operand may take one value with positive probability.
    """
    name, operands = operation.name, operation.inputs
    if name == "div" and _is_read_by(graph, operation.outputs[0], "atan"):
        return operands[1:]  # atan(y / x) jumps by pi at x = 0
    return () if _is_continuous(graph, operation, has_atoms) else operands


def _is_continuous(graph: Graph, operation: Operation, has_atoms: bool) -> bool:
    name, operands = operation.name, operation.inputs
    if name in _ALMOST_SURELY_CONSTANT:
        return True
    if name in ("eq", "ne") and (operands[0] is operands[1] or not has_atoms):
        return True
    if name == "eq" and _is_hypot_guard(graph, operation):
        return True
    if name in (*_INEQUALITIES, "eq", "ne"):
        limit = primitives.known(graph, operands[1])
        return (limit is not None and bool(np.isinf(limit).all())) or _selects_equal_cases(
            graph, operation
        )
    if name == "atan2":  # its branch cut is the negative axis of the second operand
        abscissa = primitives.known(graph, operands[1])
        return abscissa is not None and bool((abscissa > 0).all())
    used_outputs = [output for output in operation.outputs if output in graph.used]
    if name == "sort" and used_outputs != [operation.outputs[0]]:  # the others are permuted
        return False
    return (name in _CONTINUOUS or is_smooth(operation)) and all(map(is_inexact, used_outputs))


def _is_hypot_guard(graph: Graph, comparison: Operation) -> bool:
    """Return whether it is `max(abs(a), abs(b)) == 0`, as in `jnp.hypot` up to JAX 0.11."""
    maximum, limit = (
        graph.makers.get(comparison.inputs[0]),
        primitives.known(graph, comparison.inputs[1]),
    )
    if maximum is None or maximum.name != "max" or limit is None or limit.any():
        return False
    producers = map(graph.makers.get, maximum.inputs)
    return all(producer is not None and producer.name == "abs" for producer in producers)


def _is_read_by(graph: Graph, variable: Variable, name: str) -> bool:
    return any(reader.name == name and variable in reader.inputs for reader in graph.operations)


def _selects_equal_cases(graph: Graph, comparison: Operation) -> bool:
    """Return whether it only selects between cases that are equal at its threshold, as `elu`."""
    (operand, limit), (flag,) = comparison.inputs, comparison.outputs
    readers = [operation for operation in graph.operations if flag in operation.inputs]
    threshold = primitives.known(graph, limit)
    if threshold is None or flag in graph.outputs or any(r.name != "select_n" for r in readers):
        return False
    cases = tuple(variable for reader in readers for variable in reader.inputs[1:])
    pure = tuple(op for op in graph.operations if operand not in op.outputs and not op.has_effects)
    subgraph = dataclasses.replace(
        graph, inputs=(operand,), operations=pure, outputs=cases
    ).pruned()
    defined = {operand, *subgraph.constants, *subgraph.makers}
    if not subgraph.used <= defined or any(map(site_of, subgraph.operations)):
        return False
    # One evaluation proves equality only if no element of a case reads another of the operand.
    dependent = subgraph.downstream_of([operand])
    mixes_elements = any(
        op.name not in primitives.ELEMENTWISE and not dependent.isdisjoint(op.inputs)
        for op in subgraph.operations
    )
    if operand.size > 1 and mixes_elements:
        return False
    with jax.ensure_compile_time_eval():
        values = subgraph.evaluate(
            [np.broadcast_to(threshold, operand.shape).astype(operand.dtype)]
        )
    pairs = zip(values[::2], values[1::2], strict=True)
    return all(np.allclose(left, right, rtol=_JOIN_TOLERANCE, atol=0) for left, right in pairs)
