"""What identifies a model in a stored file."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from smcgpu.compiler.conversions import refresh_conversions
from smcgpu.compiler.digests import Hasher, hash_parts
from smcgpu.compiler.graph import trace
from smcgpu.compiler.snapshots import Snapshot
from smcgpu.compiler.trace_context import CACHE_EPOCH


class Identity(NamedTuple):
    """Two digests, the equality of either of which implies that the models are equal.

    Attributes:
        program: Of the traced program and its constants. It survives a refactoring, but may change
            with the version of JAX, NumPyro or smcgpu.
        source: Of the bytecode and the values that the model's functions can read. It survives an
            upgrade of those libraries. It is empty if the functions read a file, for example.
        is_complete: False if the program has a callback or an array that `program` cannot cover.
    """

    program: str
    source: str
    is_complete: bool = True

    def matches(self, other: "Identity") -> bool:
        return self.program == other.program or "" != self.source == other.source

    def combine(self, other: "Identity") -> "Identity":
        source = self.source and other.source and hash_parts(self.source, other.source)
        is_complete = self.is_complete and other.is_complete
        return Identity(hash_parts(self.program, other.program), source, is_complete)

    def bind_values(self, values: Mapping[str, object]) -> "Identity":
        """The identity with these values of the program's arguments."""
        hasher = Hasher()
        digest = hasher.hash_value(values)
        return self.combine(Identity(digest, digest, hasher.is_complete))


def identify_function(function: Callable[..., Any], *arguments: Any) -> Identity:
    """Of a JAX function without sites, for arguments of these shapes. It is traced on each call."""
    hasher, snapshot = Hasher(), Snapshot(function)
    refresh_conversions(snapshot.list_arrays())
    with CACHE_EPOCH(object()):  # or JAX would reuse its earlier traces
        digest = hasher.hash_graph(trace(function, *arguments)[0])
    source = snapshot.compute_digest() if snapshot.is_complete else ""
    return Identity(digest, source, hasher.is_complete)
