"""Which elements of an operation's inputs each element of its outputs depends on."""

import math
from collections.abc import Iterable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy import sparse

from smcgpu.compiler import primitives
from smcgpu.compiler.graph import Graph, Operation, Variable
from smcgpu.kernels.numerics import Shape

_MOST_LINKS = 2**22

# The operands in which a primitive is linear, besides those that it only moves.
_LINEAR = {
    "add": (0, 1),
    "add_any": (0, 1),
    "conv_general_dilated": (0, 1),
    "convert_element_type": (0,),
    "copy": (0,),
    "cumsum": (0,),
    "div": (0,),
    "dot_general": (0, 1),
    "mul": (0, 1),
    "neg": (0,),
    "reduce_sum": (0,),
    "scatter-add": (0, 2),
    "sub": (0, 1),
    "triangular_solve": (1,),
}
PRODUCTS = (
    "mul",
    "dot_general",
    "conv_general_dilated",
)  # linear in either operand, but not in both

Pattern: TypeAlias = sparse.csr_array  # (elements of the output, elements of the input)


def linear_operands(operation: Operation) -> Iterable[int]:
    name = primitives.get_rule_name(operation)
    if name == "select_n":
        positions: Iterable[int] = range(1, len(operation.inputs))
    elif name == "custom_linear_solve" and len(operation.outputs) == 1:
        positions = [len(operation.inputs) - 1]
    elif name == "integer_pow" and operation.params["y"] == 1:
        positions = [0]
    else:
        positions = _LINEAR.get(name) or primitives.moved_operands(operation)
    return [i for i in positions if operation.inputs[i].dtype == operation.outputs[0].dtype]


def links(outputs: np.ndarray, inputs: np.ndarray, sizes: tuple[int, int]) -> Pattern:
    """The pattern that joins each of `outputs` to the matching one of `inputs`, if not negative."""
    outputs, inputs = (each.ravel() for each in np.broadcast_arrays(outputs, inputs))
    real = (outputs >= 0) & (inputs >= 0)
    return Pattern((np.ones(real.sum(), bool), (outputs[real], inputs[real])), sizes)


def broadcasting(source: Shape, target: Shape) -> Pattern:
    return links(numbered(target), numbered(source), (math.prod(target), math.prod(source)))


def numbered(shape: Shape) -> np.ndarray:
    return np.arange(math.prod(shape)).reshape(shape)


class Dependence:
    """The patterns of one folded graph, and the elements of each variable that are ever used."""

    def __init__(self, graph: Graph, *, trivial: bool = False) -> None:
        self.graph = graph
        self._patterns: dict[tuple[Operation, int], list[Pattern] | None] = {}
        self._partly_used: dict[Variable, np.ndarray] = {}
        wholly_used = set(graph.outputs)
        for operation in () if trivial else reversed(graph.operations):
            for position, variable in enumerate(operation.inputs):
                if variable in wholly_used or variable in graph.constants:
                    continue
                used = self.used_by(operation, position) | self._partly_used.pop(variable, False)
                if used.all():
                    wholly_used.add(variable)
                else:
                    self._partly_used[variable] = used

    def used(self, variable: Variable) -> np.ndarray:
        """A flat mask. What nothing reads counts as used, since a site's value may be unread."""
        return self._partly_used.get(variable, np.broadcast_to(True, variable.size))

    def used_by(self, operation: Operation, position: int) -> np.ndarray:
        everything = np.broadcast_to(True, operation.inputs[position].size)
        selective = position in primitives.moved_operands(operation)
        if not selective and self._partly_used.keys().isdisjoint(operation.outputs):
            return everything
        if (patterns := self.patterns(operation, position)) is None:
            return everything
        pairs = zip(patterns, operation.outputs, strict=True)
        return np.any([pattern.T @ self.used(output) for pattern, output in pairs], axis=0)

    def patterns(self, operation: Operation, position: int) -> list[Pattern] | None:
        """One for each output, or None where that is unknown or too large."""
        if (operation, position) not in self._patterns:
            small = all(v.size <= _MOST_LINKS for v in (*operation.inputs, *operation.outputs))
            found = self._find(operation, position) if small and operation.outputs else None
            self._patterns[operation, position] = found
        return self._patterns[operation, position]

    def _find(self, operation: Operation, position: int) -> list[Pattern] | None:
        source, target = operation.inputs[position], operation.outputs[0]
        inputs, outputs = numbered(source.shape), numbered(target.shape)
        sizes = (target.size, source.size)
        if primitives.is_elementwise(operation):
            return [links(outputs, inputs, sizes)]
        if position not in linear_operands(operation):
            return None
        if operation.name == "reduce_sum":
            return [links(np.expand_dims(outputs, operation.params["axes"]), inputs, sizes)]
        if operation.name == "dot_general":
            return self._of_product(operation, position)
        if (
            operation.name == "cumsum"
            and source.size * source.shape[operation.params["axis"]] <= _MOST_LINKS
        ):
            along = np.moveaxis(inputs, operation.params["axis"], -1)
            return [links(along[..., None], along[..., None, :], sizes)]
        if (found := self._of_move(operation, position)) is not None:
            return found
        dense = math.prod(sizes) <= _MOST_LINKS
        return [links(outputs.reshape(-1, 1), inputs.ravel(), sizes)] if dense else None

    def _of_product(self, operation: Operation, position: int) -> list[Pattern] | None:
        (output,), other = operation.outputs, operation.inputs[1 - position]
        factors = [numbered(variable.shape) for variable in operation.inputs]
        known = primitives.known(self.graph, other)
        factors[1 - position] = np.ones(other.shape, bool) if known is None else known != 0
        left, right = primitives.as_matrices(operation, *factors)
        if left.size * right.shape[1] > _MOST_LINKS:
            return None
        terms = [left[:, :, None], right[:, None]]
        inputs = np.where(terms[1 - position], terms[position], -1)
        outputs = numbered((*inputs.shape[:3], 1))
        return [links(outputs, inputs, (output.size, operation.inputs[position].size))]

    def _of_move(self, operation: Operation, position: int) -> list[Pattern] | None:
        adding = operation.name == "scatter-add"
        moved = _LINEAR[operation.name] if adding else primitives.moved_operands(operation)
        operands = [
            np.full(v.shape, -1) if i in moved else primitives.known(self.graph, v)
            for i, v in enumerate(operation.inputs)
        ]
        source, target = operation.inputs[position], operation.outputs[0]
        dynamic = any(operand is None for operand in operands)
        overwriting = operation.name in ("scatter", "dynamic_update_slice")
        if position == 0 and (adding or (overwriting and dynamic)):
            return [broadcasting(source.shape, target.shape)]
        if not moved or dynamic:
            return None
        if operation.name in ("scatter", "scatter-add") and position == 2:
            # Every update is linked, since a GPU may keep any of those with the same index.
            destinations = _find_scatter_destinations(operation, operands[1])
            return [links(destinations, numbered(source.shape), (target.size, source.size))]
        operands[position] = numbered(source.shape)
        results = primitives.move(operation, operands)  # type: ignore[arg-type]
        return results and [links(numbered(r.shape), r, (r.size, source.size)) for r in results]


def _find_scatter_destinations(scatter: Operation, indices: Any) -> np.ndarray:
    """The flat output index of each update, or -1 for one that is dropped."""
    output_shape, update_shape = scatter.outputs[0].shape, scatter.inputs[2].shape
    dimension_numbers, mode = scatter.params["dimension_numbers"], scatter.params["mode"]

    def add_updates(updates: jax.Array) -> jax.Array:
        zeros = jnp.zeros(output_shape, np.float32)
        return lax.scatter_add(zeros, indices, updates, dimension_numbers, mode=mode)

    # The transpose gathers from the output. Up to `_MOST_LINKS`, indices are exact in float32.
    with jax.ensure_compile_time_eval():
        gather_outputs = jax.vjp(add_updates, np.zeros(update_shape, np.float32))[1]
        (gathered,) = gather_outputs((numbered(output_shape) + 1).astype(np.float32))
    return np.asarray(gathered).astype(int) - 1
