"""The JAX primitives that the compiler has rules for, and the parameters that those rules handle.

Passes look a rule up by `get_rule_name`. An operation without one is only ever slower.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from smcgpu.compiler.graph import Graph, Operation, Variable

_LARGEST_FOLDED = 4096

_BINARY = """
    add and atan2 div eq ge gt le lt max min mul ne or pow rem shift_left shift_right_arithmetic
    shift_right_logical sub xor
"""
_OTHER_ELEMENTWISE = """
    abs acos acosh add_any asin asinh atan atanh bessel_i0e bessel_i1e bitcast_convert_type cbrt
    ceil clamp convert_element_type copy cos cosh cpu_stage digamma erf erf_inv erfc exp exp2 expm1
    floor fma fmuladd integer_pow is_finite isolate jump lgamma log log1p log2 logistic neg not
    one_minus_square pole polynomial round rsqrt select_n sign sin sinh sqrt square stop_gradient
    tan tanh
"""
BROADCASTING_BINARY = frozenset(_BINARY.split())  # these accept a scalar with an array
ELEMENTWISE = BROADCASTING_BINARY | frozenset(_OTHER_ELEMENTWISE.split())

_HARMLESS = """
    add and convert_element_type cumsum dot_general eq ge gt iota le lt mul ne neg not or reduce_sum
    select_n sub
"""

_INDEXING = "dimension_numbers indices_are_sorted mode unique_indices"

# The parameters that the rules for each primitive handle. Any other parameter must be unset, such
# as the `update_jaxpr` that `x.at[i].apply` gives a scatter, or the `out_dtype` of a `mul`.
_PARAMETER_NAMES = dict.fromkeys(ELEMENTWISE, "accuracy") | {
    "bitcast_convert_type": "new_dtype",
    "broadcast_in_dim": "broadcast_dimensions shape",
    "concatenate": "dimension",
    "conv_general_dilated": """
        batch_group_count dimension_numbers feature_group_count lhs_dilation padding precision
        preferred_element_type rhs_dilation window_strides
    """,
    "convert_element_type": "new_dtype weak_type",
    "cumsum": "axis reverse",
    "custom_linear_solve": "const_lengths jaxprs",
    "dot_general": "dimension_numbers precision preferred_element_type",
    "dynamic_slice": "slice_sizes",
    "dynamic_update_slice": "",
    "gather": f"{_INDEXING} fill_value slice_sizes",
    "integer_pow": "y",
    "iota": "dimension dtype shape",
    "pad": "padding_config",
    "polynomial": "unroll",
    **{f"reduce_{name}": "axes" for name in ("and", "max", "min", "or", "prod", "sum")},
    "reshape": "dimensions new_sizes",
    "rev": "dimensions",
    "round": "rounding_method",
    "scatter": f"{_INDEXING} update_consts",
    "scatter-add": f"{_INDEXING} update_consts update_jaxpr",
    "slice": "limit_indices start_indices strides",
    "split": "axis sizes",
    "squeeze": "dimensions",
    "stack": "axis",
    "tile": "reps",
    "transpose": "permutation",
    "triangular_solve": "conjugate_a left_side lower transpose_a unit_diagonal",
    "unstack": "axis",
}
_HANDLED_PARAMETERS = {
    name: frozenset([*parameters.split(), "out_sharding", "sharding"])
    for name, parameters in _PARAMETER_NAMES.items()
}
_HANDLED_MODES = (
    lax.GatherScatterMode.CLIP,
    lax.GatherScatterMode.FILL_OR_DROP,
    lax.GatherScatterMode.PROMISE_IN_BOUNDS,
)


def get_rule_name(operation: Operation) -> str:
    """The primitive's name if the rules handle every parameter that is set, and otherwise ""."""
    handled = _HANDLED_PARAMETERS.get(operation.name)
    parameters = {name: value for name, value in operation.params.items() if value is not None}
    if handled is None or operation.has_effects or not handled.issuperset(parameters):
        return ""
    return (
        "" if "mode" in parameters and parameters["mode"] not in _HANDLED_MODES else operation.name
    )


def is_elementwise(operation: Operation) -> bool:
    """Whether each output element is a function of the matching element of each operand."""
    if get_rule_name(operation) not in ELEMENTWISE:
        return False
    # A bitcast between dtypes of different widths adds or removes an axis.
    return np.broadcast_shapes(*(v.shape for v in operation.inputs)) == operation.outputs[0].shape


def select_cases(case_indices: np.ndarray, *cases: np.ndarray) -> np.ndarray:
    """`lax.select_n` in NumPy, for any number of cases."""
    clipped = np.clip(case_indices.astype(np.int64), 0, len(cases) - 1)
    return np.take_along_axis(np.stack(cases), np.broadcast_to(clipped, cases[0].shape)[None], 0)[
        0, ...
    ]


def _broadcast(x: np.ndarray, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> np.ndarray:
    added = tuple(axis for axis in range(len(shape)) if axis not in broadcast_dimensions)
    return np.broadcast_to(np.expand_dims(x, added), shape)


def _slice(x: Any, *, start_indices: Any, limit_indices: Any, strides: Any) -> np.ndarray:
    return x[(*map(slice, start_indices, limit_indices, strides or [1] * x.ndim), ...)]


# Primitives that only move elements about, as NumPy functions that work on any element type.
_MOVES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *xs, dimension: np.concatenate(xs, dimension),
    "reshape": lambda x, *, new_sizes, dimensions, **_: np.reshape(
        x if dimensions is None else x.transpose(dimensions), new_sizes
    ),
    "rev": lambda x, *, dimensions: np.flip(x, dimensions),
    "slice": _slice,
    "split": lambda x, *, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda x, *, dimensions: x.squeeze(dimensions),
    "stack": lambda *xs, axis: np.stack(xs, axis),
    "tile": lambda x, *, reps: np.tile(x, reps),
    "transpose": lambda x, *, permutation: x.transpose(permutation),
    "unstack": lambda x, *, axis: [p.squeeze(axis) for p in np.split(x, x.shape[axis], axis)],
}

# More that only move elements once their indices are known, and which operands they move.
_INDEXED_MOVES = {
    "dynamic_slice": (0,),
    "dynamic_update_slice": (0, 1),
    "gather": (0,),
    "pad": (0, 1),
    "scatter": (0, 2),
}

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "and": np.bitwise_and,
    "eq": np.equal,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "sub": np.subtract,
    "select_n": select_cases,
}


def moved_operands(operation: Operation) -> Sequence[int]:
    """The operands whose elements the operation copies unchanged; any others are indices."""
    name = get_rule_name(operation)
    return range(len(operation.inputs)) if name in _MOVES else _INDEXED_MOVES.get(name, ())


def can_fill(operation: Operation) -> bool:
    """Whether it is a gather that gives `fill_value` for an index out of bounds."""
    mode = operation.params.get("mode")
    return operation.name == "gather" and mode is lax.GatherScatterMode.FILL_OR_DROP


def replace_fill_value(operation: Operation, fill_value: int) -> Operation:
    """The operation with another `fill_value`, if it has one."""
    if not can_fill(operation):
        return operation
    return dataclasses.replace(operation, params=operation.params | {"fill_value": fill_value})


def move(operation: Operation, operands: Sequence[np.ndarray]) -> list[np.ndarray] | None:
    """Move the elements of arrays of anything. None if a fill value would be needed."""
    if rule := _MOVES.get(operation.name):
        result = rule(*operands, **operation.params)
        return result if operation.primitive.multiple_results else [result]

    # JAX moves each element's index in the concatenation of the moved operands.
    numbered = list(operands)
    pool: list[np.ndarray] = []
    for position in moved_operands(operation):
        offset, operand = sum(map(len, pool)), operands[position]
        indices = np.arange(offset, offset + operand.size, dtype=np.int32)
        numbered[position] = indices.reshape(operand.shape)
        pool.append(operand.ravel())
    with jax.ensure_compile_time_eval():
        (sources,) = map(np.asarray, replace_fill_value(operation, -1).apply(*numbered))
    if (sources < 0).any():
        return None
    return [np.concatenate(pool)[sources.ravel()].reshape(sources.shape)]


def as_matrices(product: Operation, left: Any, right: Any) -> list[Any]:
    """The operands of a `dot_general`, each as (batch, free, contracted)."""
    inners, batches = product.params["dimension_numbers"]
    arranged = []
    for x, batch, inner in zip((left, right), batches, inners, strict=True):
        free = [axis for axis in range(x.ndim) if axis not in (*batch, *inner)]
        sizes = [math.prod(x.shape[axis] for axis in axes) for axes in (batch, free, inner)]
        arranged.append(x.transpose(*batch, *free, *inner).reshape(sizes))
    return arranged


def known(graph: Graph, variable: Variable) -> np.ndarray | None:
    """The value of a constant of a folded graph, if it is small enough to inspect."""
    value = graph.constants.get(variable)
    return value if type(value) is np.ndarray else None


def is_harmless(operation: Operation) -> bool:
    """Whether it only adds, multiplies, compares or rearranges, and so cannot make a NaN."""
    name = get_rule_name(operation)
    return name in _HARMLESS.split() or name in _MOVES or name in _INDEXED_MOVES


def is_costly(operation: Operation) -> bool:
    """Whether it is more than XLA would fuse into a loop that it is already running."""
    cheap = operation.name in ELEMENTWISE or operation.name == "iota" or moved_operands(operation)
    return not cheap and not operation.has_effects


def fold_constants(graph: Graph) -> Graph:
    """Work out simple arithmetic on constants, which makes most indices static."""
    constants = {variable: _on_host(variable, value) for variable, value in graph.constants.items()}
    operations = []
    for operation in graph.operations:
        operands = [constants.get(variable) for variable in operation.inputs]
        foldable = all(type(operand) is np.ndarray for operand in operands)
        if foldable and (results := _fold(operation, operands)) is not None:
            for variable, result in zip(operation.outputs, results, strict=True):
                constants[variable] = np.asarray(result).astype(variable.dtype)
        else:
            operations.append(operation)
    return Graph(graph.inputs, constants, tuple(operations), graph.outputs)


def _on_host(variable: Variable, value: Any) -> Any:
    inspectable = variable.is_numeric and not isinstance(value, jax.core.Tracer)
    return (
        np.array(value, variable.dtype)
        if inspectable and variable.size <= _LARGEST_FOLDED
        else value
    )


def _fold(operation: Operation, operands: Sequence[Any]) -> Sequence[np.ndarray] | None:
    if not all(v.is_numeric and v.size <= _LARGEST_FOLDED for v in operation.outputs):
        return None
    name = get_rule_name(operation)
    if name in _MOVES:
        return move(operation, operands)
    if name == "iota":
        shape, axis = operation.params["shape"], operation.params["dimension"]
        return [np.indices(shape)[axis]]
    if not all(x.dtype.kind in "biuf" and np.isfinite(x).all() for x in operands):
        return None
    if name == "convert_element_type":
        return operands if _is_in_range(operands[0], operation.outputs[0].dtype) else None
    with np.errstate(all="ignore"):
        return [_ARITHMETIC[name](*operands)] if name in _ARITHMETIC else None


def _is_in_range(values: np.ndarray, dtype: np.dtype) -> bool:
    """Whether NumPy converts `values` to `dtype` as XLA does, which saturates floats."""
    if dtype.kind == "b" or (values.dtype.kind != "f" and dtype.kind in "iu"):
        return True
    limits: Any = np.iinfo(dtype) if dtype.kind in "iu" else np.finfo(dtype)
    wide = values.astype(np.float64)
    return bool(((wide >= float(limits.min)) & (wide < float(limits.max))).all())
