"""A pytree split into its arrays, which are traced, and the rest, which is compiled in."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from smcgpu.compiler.snapshots import ATOMIC_TYPES


@dataclasses.dataclass(frozen=True)
class Skeleton:
    """A pytree with the shapes of its arrays in their place. Equal skeletons share a program."""

    structure: Any
    leaves: tuple[Any, ...]
    kinds: tuple[type, ...]  # since 1, 1.0 and True are equal

    def shapes(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(*leaf) for leaf in self.leaves if type(leaf) is _Slot]

    def get_objects(self) -> list[Any]:
        """The leaves that are neither arrays nor immutable values."""
        return [x for x in self.leaves if type(x) is not _Slot and type(x) not in ATOMIC_TYPES]

    def list_paths(self) -> list[str]:
        """The path of each array, as in `['weights'][0]`."""
        paths = jax.tree.leaves_with_path(self.structure.unflatten(range(len(self.leaves))))
        return [jax.tree_util.keystr(path) for path, i in paths if type(self.leaves[i]) is _Slot]

    def fill(self, arrays: Sequence[Any]) -> Any:
        supply = iter(arrays)
        leaves = [next(supply) if type(leaf) is _Slot else leaf for leaf in self.leaves]
        return jax.tree.unflatten(self.structure, leaves)


class _Slot(tuple[Any, ...]):
    """The shape and type of an array."""

    __slots__ = ()


def split(tree: Any) -> tuple[list[Any], Skeleton]:
    leaves, structure = jax.tree.flatten(tree)
    arrays, fixed = [], []
    for leaf in leaves:
        if isinstance(leaf, np.ndarray | jax.Array | jax.ShapeDtypeStruct):
            arrays.append(leaf)
            leaf = _Slot((leaf.shape, leaf.dtype))
        fixed.append(leaf)
    return arrays, Skeleton(structure, tuple(fixed), tuple(map(type, fixed)))
