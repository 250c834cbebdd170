"""A population as named arrays with the particles first, whatever their layout on the device."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from smcgpu.archives import with_type_of, without_key_type
from smcgpu.compiler.vectorised import is_batch
from smcgpu.errors import ModelError


def named_arrays(tree: Any) -> dict[str, np.ndarray]:
    def plain(leaf: Any) -> np.ndarray:
        return np.asarray(without_key_type(leaf.stacked() if is_batch(leaf) else leaf))

    leaves = jax.tree.leaves_with_path(tree, is_leaf=is_batch)
    return {_name(path): plain(leaf) for path, leaf in leaves}


def restored(arrays: Mapping[str, np.ndarray], template: Any) -> Any:
    """A pytree like `template` from what `named_arrays` gave."""
    expected = {name: x.shape for name, x in named_arrays(template).items()}
    found = {name: x.shape for name, x in arrays.items()}
    for name in sorted(found.keys() | expected.keys()):
        if found.get(name) != expected.get(name):
            raise ModelError(f"its {name} has shape {found.get(name)}, not {expected.get(name)}")

    def rebuilt(path: Any, leaf: Any) -> Any:
        like = leaf.parts[0] if is_batch(leaf) else leaf
        array = with_type_of(like, jnp.asarray(arrays[_name(path)]))
        return leaf.holding(array) if is_batch(leaf) else array

    return jax.tree.map_with_path(rebuilt, template, is_leaf=is_batch)


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")
