"""Copy a result's arrays from devices to the host."""

from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils


def copy_to_host(leaf: Any) -> Any:
    """Return a numeric JAX array as a NumPy array, and any other leaf unchanged.

    Every process must call it for an array that is sharded over several processes.
    """
    if not isinstance(leaf, jax.Array) or isinstance(leaf, jax.core.Tracer):
        return leaf
    if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.extended):
        return leaf
    if not (leaf.is_fully_addressable or leaf.is_fully_replicated):
        leaf = multihost_utils.process_allgather(leaf, tiled=True)
    return np.asarray(leaf)


def read_run(tree: Any, run: tuple[int, ...]) -> Any:
    """Return one run of a batch on the host. For a single run, `run` is ()."""
    return jax.tree.map(lambda leaf: copy_to_host(leaf)[run], tree)
