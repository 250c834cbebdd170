"""A function of one particle, run for many. What no particle's own values touch is done once."""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from smcgpu.compiler import batching
from smcgpu.compiler.batching import Batch
from smcgpu.compiler.graph import Graph, Operation, Variable, trace
from smcgpu.compiler.linearization import run_with_strong_zeros
from smcgpu.compiler.primitives import fold_constants, is_costly
from smcgpu.kernels.random import Counter
from smcgpu.kernels.spreading import TOGETHER, Spread

_WORD: Any = jax.ShapeDtypeStruct((), np.uint32)
COUNTER = Counter(_WORD, _WORD, _WORD)

_USUAL_PASSES = 1000  # of a while loop, on the high side
_SHARED_COST = 10  # of work that is not spread over the particles
_LEAST_COST = 100  # of any operation


class Vectorised:
    """The array code that a one-particle function emits, with its variables as pytrees."""

    def __init__(
        self, function: Callable[..., Any], *examples: Any, strong_zeros: bool = False
    ) -> None:
        """With `strong_zeros`, values that have no effect cannot make a derivative NaN."""
        self.strong_zeros = strong_zeros
        graph, self.output = trace(function, *examples)
        self.graph: Graph = fold_constants(graph.pruned())
        self.inputs = jax.tree.unflatten(jax.tree.structure(examples), graph.inputs)
        self.outputs = jax.tree.unflatten(jax.tree.structure(self.output), graph.outputs)

    def __call__(
        self, *arguments: Any, width: int, varies: Any = None, spread: Spread = TOGETHER
    ) -> Any:
        """Arguments hold shared arrays and `Batch`es. `varies` says which outputs are batches.

        It may be a prefix of their tree, and by default is those that depend on a batch.
        """
        leaves = jax.tree.leaves(arguments, is_leaf=is_batch)
        own = {v: x for v, x in zip(self.graph.inputs, leaves, strict=True) if is_batch(x)}
        reached = self.graph.downstream_of(own)
        flags = jax.tree.map(
            lambda flag, part: jax.tree.map(lambda v: v in reached if flag is None else flag, part),
            varies,
            self.outputs,
            is_leaf=lambda node: node is None,
        )

        def run(batches: list[Batch]) -> tuple[list[Batch], list[Any]]:
            some, size = with_batches(leaves, batches), len(batches[0].parts[0])
            options: Any = {"varying": jax.tree.leaves(flags), "size": size, "width": width}
            found = self._run_graph(functools.partial(batching.run, **options), self.graph, some)
            return batches_of(found), emptied(found)

        batches, outputs = spread.blockwise(run, list(own.values()))
        outputs = with_batches(outputs, batches)
        return jax.tree.unflatten(jax.tree.structure(self.output), outputs)

    def reached_from(self, inputs: Any) -> set[Variable]:
        return self.graph.downstream_of(jax.tree.leaves(inputs))

    def settled(self, sources: Any, fed: Any, made: Any, varies: Any) -> tuple[Any, set[Variable]]:
        """Which of the inputs `fed` come to vary in a loop that feeds them the outputs `made`.

        `sources` always vary, and those marked in `varies` do at first. Also give all that varies.
        """
        while True:
            pairs = zip(*map(jax.tree.leaves, (fed, varies)), strict=True)
            reached = self.reached_from([sources, [variable for variable, on in pairs if on]])
            widened = jax.tree.map(lambda on, v, found=reached: on or v in found, varies, made)
            if jax.tree.leaves(widened) == jax.tree.leaves(varies):
                return varies, reached
            varies = widened

    def work(self, varying: set[Variable], size: int) -> float:
        """Roughly how many operations on one number a call takes."""
        return _work(self.graph, lambda op: not varying.isdisjoint(op.outputs), size)

    def hoisted(self, first_argument: Any) -> "Vectorised":
        """Do now the costly work that needs only the first argument, which XLA leaves in loops."""
        graph, values = self.graph, jax.tree.leaves(first_argument)
        later = graph.downstream_of(graph.inputs[len(values) :])
        early = [op for op in graph.operations if is_costly(op) and later.isdisjoint(op.outputs)]
        made = tuple(variable for operation in early for variable in operation.outputs)
        pure = tuple(op for op in graph.operations if not op.has_effects)
        invariant = Graph(graph.inputs[: len(values)], graph.constants, pure, made).pruned()
        found = self._run_graph(Graph.evaluate, invariant, values) if made else []
        rest = tuple(op for op in graph.operations if op not in early)
        constants = graph.constants | dict(zip(made, found, strict=True))
        lighter = copy.copy(self)
        lighter.graph = Graph(graph.inputs, constants, rest, graph.outputs).pruned()
        return lighter

    def _run_graph(self, run_graph: Callable[..., Any], graph: Graph, arguments: list[Any]) -> Any:
        if self.strong_zeros:
            return run_with_strong_zeros(run_graph, graph, arguments)
        return run_graph(graph, arguments)


def _work(graph: Graph, varies: Callable[[Operation], bool], size: int) -> float:
    total = 0.0
    for operation in graph.operations:
        loop, sizes = operation.loop(), [v.size for v in (*operation.inputs, *operation.outputs)]
        if inner := operation.bodies():
            passes = (loop.length or _USUAL_PASSES) if loop else 1
            total += passes * sum(_work(g, lambda _, op=operation: varies(op), size) for g in inner)  # type: ignore[misc]
            continue
        count = (
            math.isqrt(math.prod(sizes))
            if operation.name == "dot_general"
            else max(sizes, default=0)
        )
        total += count * (size if varies(operation) else _SHARED_COST) + _LEAST_COST
    return total


def for_each(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function of one particle on shared arrays and batches."""
    vectorised = Vectorised(function, *examples_of(arguments))
    width = max((math.prod(b.shape) for b in batches_of(arguments) if b.split), default=1)
    return vectorised(*arguments, width=width)


def is_batch(node: Any) -> bool:
    return isinstance(node, Batch)


def batches_of(tree: Any) -> list[Batch]:
    return list(filter(is_batch, jax.tree.leaves(tree, is_leaf=is_batch)))


def with_batches(tree: Any, batches: list[Batch]) -> Any:
    """`tree` with other batches in place of its own, and the same shared arrays."""
    supply = iter(batches)
    return jax.tree.map(lambda x: next(supply) if is_batch(x) else x, tree, is_leaf=is_batch)


def inherited(
    tree: Any, ancestors: Array, due: Array | None = None, spread: Spread = TOGETHER
) -> Any:
    """`inherit`, for the batches of `tree`."""
    return with_batches(tree, spread.inherit(batches_of(tree), ancestors, due))


def emptied(tree: Any) -> Any:
    """Just its shared arrays. `with_batches` fills it again."""
    return with_batches(tree, [dataclasses.replace(b, parts=[]) for b in batches_of(tree)])


def examples_of(tree: Any) -> Any:
    """The shapes that one particle sees."""

    def example(x: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape, (x.parts[0] if is_batch(x) else x).dtype)

    return jax.tree.map(example, tree, is_leaf=is_batch)


def stacked(tree: Any, size: int) -> Any:
    """With every leaf as one array that has the particles first."""
    return jax.tree.map(
        lambda x: x.stacked() if is_batch(x) else lax.broadcast(x, (size,)), tree, is_leaf=is_batch
    )


def numbered(counter: Counter, size: int) -> Counter:
    """For `size` particles, numbered from the counter's own."""
    return counter._replace(particle=Batch.of(counter.particle + lax.iota(np.uint32, size)))  # type: ignore[arg-type]
