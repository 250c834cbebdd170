"""Refuse a function that keeps state outside its arguments.

It is traced once and its graph runs for every row, so such state would never advance.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from smcgpu.compiler.digests import Hasher
from smcgpu.compiler.graph import Graph
from smcgpu.compiler.lines import failing_line
from smcgpu.compiler.snapshots import Snapshot
from smcgpu.compiler.tracing import NotConcreteError
from smcgpu.errors import ModelError

_RETRACE_COUNT = 2
_ADVICE = (
    "It is traced once, and not called for each row. Return whatever changes from step as part of "
    'the state, use inputs["t"] for the row\'s index, and draw with numpyro.sample.'
)


class TracedFunction(NamedTuple):
    """`graph` is what `trace(function, *examples)` gave. `label` names it in messages."""

    label: str
    graph: Graph
    trace: Callable[..., tuple[Graph, Any]]
    function: Callable[..., Any]
    examples: Sequence[Any]


class _Variable(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], None]


@contextlib.contextmanager
def refuse_leaked_tracers() -> Iterator[None]:
    try:
        yield
    except jax.errors.UnexpectedTracerError as error:
        raise ModelError(
            f"At {failing_line(error)}, the model reads an array that it stored outside its state, "
            f"in a global, a closure or an object. {_ADVICE}"
        ) from error


def check_stateless(traced: TracedFunction, roots: Sequence[Any]) -> None:
    """Writes that the function does not read back, such as a log, are allowed."""
    numbers = [(each, each.read()) for each in _find_numbers(Snapshot(*roots))]
    expected = Hasher().hash_graph(traced.graph)
    # JAX caches a trace by its function, so each needs a new one.
    copies = (functools.partial(traced.function) for _ in range(_RETRACE_COUNT))
    graphs = (traced.trace(function, *traced.examples)[0] for function in copies)
    is_repeatable = all(Hasher().hash_graph(graph) == expected for graph in graphs)
    if not is_repeatable or _reads_any(traced, [x for x, old in numbers if x.read() is not old]):
        raise ModelError(
            f"{traced.label} reads a value that changes each time it is called, in a global, a "
            f"closure, an object or a random generator. {_ADVICE}"
        )


def _reads_any(traced: TracedFunction, counters: list[_Variable]) -> bool:
    """Whether the graph depends on `counters`, even if only once they pass some threshold."""
    if not counters:
        return False

    def call_with_traced_counters(probe: Any, *arguments: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for counter in counters:
                stack.callback(counter.write, counter.read())
                counter.write(probe)
            return traced.function(*arguments)

    try:
        graph, _ = traced.trace(call_with_traced_counters, np.int32(0), *traced.examples)
    except NotConcreteError:
        return True
    return graph.inputs[0] in graph.used


def _find_numbers(snapshot: Snapshot) -> Iterator[_Variable]:
    """The assignable variables, attributes and items that hold a Python number."""
    for container, names in snapshot.containers:
        if isinstance(container, dict | list):
            keys = names or (container if isinstance(container, dict) else range(len(container)))
            variables = [_bind_item(container, key) for key in keys]
        else:
            variables = [_bind_attribute(container, name) for name in names]
        yield from (each for each in variables if type(each.read()) in (int, float))


def _bind_item(container: Any, key: Any) -> _Variable:
    def read() -> Any:
        if isinstance(container, dict):
            return container.get(key)
        return container[key] if key < len(container) else None

    return _Variable(read, functools.partial(container.__setitem__, key))


def _bind_attribute(owner: Any, name: str) -> _Variable:
    def read() -> Any:
        with contextlib.suppress(AttributeError, ValueError):  # the latter for an empty cell
            return getattr(owner, name)

    return _Variable(read, functools.partial(setattr, owner, name))
