"""When to trace a model again, and when the new trace can reuse compiled code.

A trace is reused while a `Snapshot` of what its functions can read is current. Otherwise they are
traced again, and a program that equals one in memory is replaced by that one, whose plans and
compiled code are cached on it. A program lives as long as a model that uses it, or while it is
among the few most recently used.
"""

import dataclasses
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from smcgpu.compiler.conversions import refresh_conversions
from smcgpu.compiler.digests import Hasher
from smcgpu.compiler.identity import Identity
from smcgpu.compiler.side_effects import TracedFunction, check_stateless
from smcgpu.compiler.snapshots import Snapshot
from smcgpu.compiler.tracing import NotConcreteError

MAX_RECENT_PROGRAMS = 6
_MAX_TRACES_PER_OWNER = 32


class Candidate(NamedTuple):
    """A fresh trace."""

    program: Any  # `load_program` sets its attribute `identity`
    compute_digest: Callable[[Hasher], str]
    metadata: Any  # what else must be equal for programs to be interchangeable
    repeated_functions: Sequence[TracedFunction]  # those that stand for every row


@dataclasses.dataclass(frozen=True, eq=False)
class _Entry:
    base: Any  # it and `roots` are held so that their ids stay unique
    roots: Sequence[Any]
    key: Hashable
    snapshot: Snapshot
    program: Any  # or the `NotConcreteError` that tracing raised
    identity: Identity | None


_entries = weakref.WeakValueDictionary[Hashable, _Entry]()
_programs = weakref.WeakSet[Any]()
_recent_entries: dict[Hashable, _Entry] = {}
_lock = threading.Lock()


def load_program(
    owner: Any,
    roots: Sequence[Any],
    key: Hashable,
    trace: Callable[[], Candidate],
    base: Any = None,
) -> Any:
    """The program of `trace()`, or the `NotConcreteError` that it raises.

    Args:
        owner: The object that keeps the program alive.
        roots: The user's functions and objects that `trace` reads, compared by identity.
        key: All else that it reads, compared by equality.
        trace: Traces the functions.
        base: The program that `trace` extends, if any.
    """
    index = (id(base), *map(id, roots), hash(key))  # the key itself could keep `owner` alive
    entry = _entries.get(index)
    if entry is None or entry.key != key or not entry.snapshot.is_current():
        entry = _entries[index] = _Entry(base, roots, key, *_trace_program(roots, key, trace))
    with _lock:
        _retain(vars(owner).setdefault("_retained_traces", {}), index, entry, _MAX_TRACES_PER_OWNER)
        _retain(_recent_entries, id(entry.program), entry, MAX_RECENT_PROGRAMS)
    vars(entry.program)["identity"] = entry.identity  # its source digest is the latest caller's
    return entry.program


def _retain(cache: dict[Hashable, _Entry], index: Hashable, entry: _Entry, limit: int) -> None:
    cache.pop(index, None)
    cache[index] = entry
    if len(cache) > limit:
        del cache[next(iter(cache))]


def _trace_program(
    roots: Sequence[Any], key: Hashable, trace: Callable[[], Candidate]
) -> tuple[Snapshot, Any, Identity | None]:
    snapshot = Snapshot(*roots, key)
    arrays = snapshot.list_arrays()
    refresh_conversions(arrays)
    try:
        candidate = trace()
    except NotConcreteError as error:
        return snapshot, error, None
    hasher = Hasher()
    digest = candidate.compute_digest(hasher)
    # A program that refers to the user's mutable objects can only stand for one with the same.
    referents = [*roots] * hasher.has_callbacks + arrays * hasher.has_nested_arrays
    signature = (digest, list(map(id, referents)), candidate.metadata)
    with _lock:
        programs = list(_programs)
    program = next((each for each in programs if each._signature == signature), None)
    if not snapshot.is_current():  # the functions may have side effects
        for traced in candidate.repeated_functions if program is None else ():
            check_stateless(traced, roots)
        snapshot = Snapshot(*roots, key) if snapshot.is_complete else snapshot
    if program is None:
        program = candidate.program
        vars(program).update(_signature=signature, _referents=referents)
        with _lock:
            _programs.add(program)
    source = snapshot.compute_digest() if snapshot.is_complete else ""
    return snapshot, program, Identity(digest, source, hasher.is_complete)
