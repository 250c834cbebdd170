"""Run a one-particle graph for a whole population.

This is `vmap`, except that each element of a small array becomes a vector over the particles of
its own. Slices, rolls, small sums and small matrix products then cost nothing or fuse, where under
`vmap` they defeat vectorisation and take several times as long.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from smcgpu.compiler import primitives
from smcgpu.compiler.batched_loops import run_scan, run_while
from smcgpu.compiler.graph import Graph, Loop, Operation, Variable
from smcgpu.kernels.matrices import SMALL
from smcgpu.kernels.staging import stage

WIDEST = 36  # elements
_MOST_OPERATIONS = 12_000  # compiling takes about a second for each 5,000

# XLA accumulates the products of narrower floats in float32.
_ACCUMULATOR_DTYPES = frozenset(map(np.dtype, ["i4", "i8", "u4", "u8", "f4", "f8", "c8", "c16"]))

_REDUCTIONS: dict[str, Callable[[Any, Any], Array]] = {
    "reduce_and": lax.bitwise_and,
    "reduce_max": lax.max,
    "reduce_min": lax.min,
    "reduce_or": lax.bitwise_or,
    "reduce_prod": lax.mul,
    "reduce_sum": lax.add,
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    """One array for each particle: a vector for each element, or one array with particles first."""

    parts: list[Array]
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    split: bool = dataclasses.field(metadata={"static": True})

    @staticmethod
    def of(scalars: Array) -> "Batch":
        return Batch([scalars], (), split=True)

    def stacked(self) -> Array:
        """As one array, with the particles first."""
        # XLA does not vectorise what it fuses into a stack.
        return self.join(list(map(stage, self.parts)) if len(self.parts) > 1 else self.parts)

    def join(self, results: Sequence[Array]) -> Array:
        """Put together one result for each part, with the elements' axes last."""
        if not self.split or not self.shape:
            return results[0]
        return jnp.stack(results, -1).reshape(results[0].shape + self.shape)

    def holding(self, stacked: Array) -> "Batch":
        """A batch laid out like this one, that stacks to `stacked`."""
        if not self.split or not self.shape:
            return dataclasses.replace(self, parts=[stacked])
        flat = stacked.reshape(*stacked.shape[: -len(self.shape)], math.prod(self.shape))
        return dataclasses.replace(self, parts=[flat[..., i] for i in range(flat.shape[-1])])


def width_to_split(graph: Graph, varying: set[Variable]) -> int:
    """The most elements that an array may have and be split, given the work that that makes."""
    sizes = [_work(op) for op in graph.operations if not varying.isdisjoint(op.outputs)]
    for width in (WIDEST, 8):
        if sum(work for size, work in sizes if 1 < size <= width) <= _MOST_OPERATIONS:
            return width
    return 1


def run(
    graph: Graph, arguments: Sequence[Any], varying: Sequence[bool], size: int, width: int
) -> list[Any]:
    """Evaluate on arrays that all particles share and `Batch`es. `varying` outputs are batches."""
    population = _Population(size, width)
    arguments = [population.opened(a) if isinstance(a, Batch) else a for a in arguments]
    outputs = zip(graph.evaluate(arguments, population.apply), graph.outputs, varying, strict=True)
    return [population.closed(x, variable) if varies else x for x, variable, varies in outputs]


def arranged(values: Sequence[Any], shapes: Sequence[Any], *how: Any) -> list[Any]:
    """Values as `run` would give them, were they outputs with these shapes."""
    own = tuple(Variable(each.shape, each.dtype) for each in shapes)
    return run(Graph(own, {}, (), own), values, *how)


@dataclasses.dataclass(frozen=True)
class _Split:
    elements: np.ndarray  # of objects: each a vector over the particles, or a shared scalar


@dataclasses.dataclass(frozen=True)
class _Whole:
    array: Array  # with the particles first


class _Population:
    def __init__(self, size: int, width: int) -> None:
        self.size, self.width = size, width

    def opened(self, batch: Batch) -> _Split | _Whole:
        return _Split(_objects(batch.parts, batch.shape)) if batch.split else _Whole(batch.parts[0])

    def closed(self, value: Any, variable: Variable) -> Batch:
        if not self.splits(variable):
            return Batch([self.whole(value, variable)], variable.shape, split=False)
        parts = [self.vector(element) for element in self.elements(value, variable).flat]
        return Batch(
            [lax.convert_element_type(p, variable.dtype) for p in parts], variable.shape, True
        )

    def apply(self, operation: Operation, *operands: Any) -> Sequence[Any]:
        if not any(isinstance(operand, _Split | _Whole) for operand in operands):
            return (
                [_fused_dot(operation, *operands)]
                if _is_tiny_dot(operation)
                else operation.apply(*operands)
            )
        own = [isinstance(operand, _Split | _Whole) for operand in operands]
        if not operation.has_effects and (loop := operation.loop()):
            return self.loop(loop, operation, operands, own)
        results = self.by_element(operation, operands)
        if results is not None:
            return [_Split(result) for result in results]
        axes = [0 if flag else None for flag in own]
        arrays = [
            operand if axis is None else self.whole(operand, variable)
            for operand, axis, variable in zip(operands, axes, operation.inputs, strict=True)
        ]
        return [_Whole(array) for array in jax.vmap(operation.apply, tuple(axes))(*arrays)]

    def loop(
        self, loop: Loop, operation: Operation, operands: Sequence[Any], own: list[bool]
    ) -> list[Any]:
        loop = loop._replace(body=primitives.fold_constants(loop.body))
        each = zip(operands, operation.inputs, own, strict=True)
        arguments = [self.closed(x, variable) if flag else x for x, variable, flag in each]
        inner = functools.partial(run, width=self.width)
        run_loop = run_while if loop.test else functools.partial(run_scan, width=self.width)
        results = run_loop(loop, arguments, own, self.size, inner)
        return [self.opened(x) if isinstance(x, Batch) else x for x in results]

    def by_element(self, operation: Operation, operands: Sequence[Any]) -> list[np.ndarray] | None:
        moved = primitives.moved_operands(operation)
        valued = [operation.inputs[i] for i in moved] or operation.inputs
        if not all(map(self.splits, (*valued, *operation.outputs))):
            return None
        if moved:
            if any(type(x) is not np.ndarray for i, x in enumerate(operands) if i not in moved):
                return None
            parts = [
                self.elements(x, variable) if i in moved else x
                for i, (x, variable) in enumerate(zip(operands, operation.inputs, strict=True))
            ]
            return primitives.move(operation, parts)
        if (rule := self.rule(operation)) is None:
            return None
        return [rule(operation, *map(self.elements, operands, operation.inputs))]

    def rule(self, operation: Operation) -> Callable[..., np.ndarray] | None:
        if primitives.is_elementwise(operation):
            return self.each
        if _is_expandable_dot(operation):
            return _dot
        return _reduce if primitives.get_rule_name(operation) in _REDUCTIONS else None

    def each(self, operation: Operation, *operands: np.ndarray) -> np.ndarray:
        name = operation.name

        def one(*scalars: Any) -> Any:
            # Sparse coefficients make most terms of a Gaussian update vanish.
            if name in ("mul", "add", "add_any") and any(map(_is_zero, scalars)):
                return scalars[_is_zero(scalars[0]) == (name != "mul")]
            if name not in primitives.BROADCASTING_BINARY and any(map(np.ndim, scalars)):
                scalars = tuple(map(self.vector, scalars))
            return operation.apply(*scalars)[0]

        joint = np.broadcast_arrays(*operands)
        return _objects(list(map(one, *(x.flat for x in joint))), joint[0].shape)

    def splits(self, variable: Variable) -> bool:
        return variable.is_numeric and 0 < variable.size <= self.width

    def vector(self, element: Any) -> Array:
        return element if np.ndim(element) else lax.broadcast(element, (self.size,))

    def elements(self, value: Any, variable: Variable) -> np.ndarray:
        if isinstance(value, _Split):
            return value.elements
        if type(value) is np.ndarray:
            return _objects(list(value.flat), variable.shape)
        array = value.array if isinstance(value, _Whole) else jnp.asarray(value)
        if not variable.shape:
            return _objects([array], ())
        # Unless it is staged, XLA works the whole array out again for each element.
        array = stage(array) if isinstance(value, _Whole) else array
        flat = array.reshape(*array.shape[: array.ndim - len(variable.shape)], variable.size)
        columns = [lax.index_in_dim(flat, i, -1, keepdims=False) for i in range(variable.size)]
        return _objects(columns, variable.shape)

    def whole(self, value: Any, variable: Variable) -> Array:
        if isinstance(value, _Split):
            return Batch(
                list(map(self.vector, value.elements.flat)), variable.shape, True
            ).stacked()
        return value.array if isinstance(value, _Whole) else lax.broadcast(value, (self.size,))


def _reduce(operation: Operation, operand: np.ndarray) -> np.ndarray:
    axes, shape = operation.params["axes"], operation.outputs[0].shape
    groups = np.moveaxis(operand, axes, range(-len(axes), 0)).reshape(math.prod(shape), -1)
    return _objects([functools.reduce(_REDUCTIONS[operation.name], row) for row in groups], shape)


def _dot(operation: Operation, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    (output,) = operation.outputs

    def inner_product(row: np.ndarray, column: np.ndarray) -> Any:
        pairs = [pair for pair in zip(row, column, strict=True) if not any(map(_is_zero, pair))]
        terms = [lax.mul(*pair) for pair in pairs] or [output.dtype.type(0)]
        return functools.reduce(lax.add, terms)

    blocks = zip(*primitives.as_matrices(operation, left, right), strict=True)
    products = [inner_product(row, col) for rows, cols in blocks for row in rows for col in cols]
    return _objects(products, output.shape)


def _is_tiny_dot(operation: Operation) -> bool:
    if not _is_expandable_dot(operation):
        return False
    inner = math.prod(
        operation.inputs[0].shape[i] for i in operation.params["dimension_numbers"][0][0]
    )
    return 0 < inner <= SMALL


def _fused_dot(operation: Operation, left: Any, right: Any) -> Array:
    """A product with a short inner axis as elementwise code: a library call would cost more."""
    left, right = primitives.as_matrices(operation, jnp.asarray(left), jnp.asarray(right))
    terms = [left[:, :, None, k] * right[:, None, :, k] for k in range(left.shape[-1])]
    return functools.reduce(jnp.add, terms).reshape(operation.outputs[0].shape)


def _is_expandable_dot(operation: Operation) -> bool:
    """Whether it is a `dot_general` that equals a sum of products in its output's dtype."""
    if primitives.get_rule_name(operation) != "dot_general":
        return False
    dtypes = {variable.dtype for variable in (*operation.inputs, *operation.outputs)}
    has_default_algorithm = isinstance(operation.params["precision"], tuple | None)
    return has_default_algorithm and len(dtypes) == 1 and dtypes <= _ACCUMULATOR_DTYPES


def _is_zero(element: Any) -> bool:
    return isinstance(element, np.generic) and bool(element == 0)


def _work(operation: Operation) -> tuple[int, int]:
    """The size of the largest array involved, and how many operations splitting it makes."""
    sizes = [variable.size for variable in (*operation.inputs, *operation.outputs)]
    if operation.name == "dot_general":
        return max(sizes), 2 * math.isqrt(math.prod(sizes))
    return max(sizes), 0 if primitives.moved_operands(operation) else max(sizes)


def _objects(items: Sequence[Any], shape: tuple[int, ...]) -> np.ndarray:
    return np.fromiter(items, object, len(items)).reshape(shape)
