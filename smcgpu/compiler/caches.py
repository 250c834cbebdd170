"""Caches that keep no discarded model alive, and give no result for an edited one."""

import enum
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from smcgpu.compiler.conversions import refresh_conversions
from smcgpu.compiler.graph import Graph
from smcgpu.compiler.snapshots import Snapshot

_Result = TypeVar("_Result")

_MAX_ENTRIES = 64  # for each function and program
_MAX_FUNCTIONS = 6


def cache_per_program(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """Like `functools.lru_cache`, for a function of a graph, stages, a plan or a record of one.

    The cache is stored on the first graph in the positional arguments, so it keeps no model alive.
    """

    @functools.wraps(function)
    def call_cached(*arguments: Any) -> _Result:
        if (graph := next(find_instances(Graph, arguments), None)) is None:
            raise TypeError(f"No argument of {function.__qualname__} contains a Graph.")
        caches = vars(graph).setdefault("_caches", {})
        if function not in caches:
            caches[function] = functools.lru_cache(_MAX_ENTRIES)(function)
        return caches[function](*arguments)

    return call_cached


def cache_while_current(build: Callable[..., _Result]) -> Callable[..., _Result]:
    """Cache `build(function, *options)` until anything that the user's `function` reads changes."""

    @functools.lru_cache(_MAX_FUNCTIONS)
    def get_slot(*arguments: Any) -> list[Any]:
        return []

    @functools.wraps(build)
    def call_cached(function: Callable[..., Any], *options: Any) -> _Result:
        slot = get_slot(function, *options)
        if not slot or not slot[0].is_current():
            slot[:] = Snapshot(function), build(function, *options)
            refresh_conversions(slot[0].list_arrays())
        return slot[1]

    return call_cached


def find_instances(expected_types: Any, values: Iterable[Any]) -> Iterator[Any]:
    """The outermost instances, depth first, in `values` and in their tuples and smcgpu objects."""
    for value in values:
        if isinstance(value, expected_types):
            yield value
        elif isinstance(value, tuple):
            yield from find_instances(expected_types, value)
        elif type(value).__module__.startswith("smcgpu.") and not isinstance(value, enum.Enum):
            yield from find_instances(expected_types, getattr(value, "__dict__", {}).values())
