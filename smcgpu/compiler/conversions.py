"""Keep JAX's 32-bit copies of the user's NumPy arrays up to date.

JAX converts an array once, and reuses the copy for as long as any cached trace refers to it. A new
trace would then miss an in-place edit.
"""

from collections.abc import Sequence

import jax
import numpy as np


def refresh_conversions(arrays: Sequence[np.ndarray]) -> None:
    numeric = [x for x in arrays if x.dtype.kind in "iufc" and x.dtype.isnative and x.size]
    for array in (x for x in numeric if jax.dtypes.canonicalize_dtype(x.dtype) != x.dtype):
        with np.errstate(all="ignore"):  # the model may never pass this array to JAX
            for conversion in _get_constants(array):
                np.copyto(np.asarray(conversion), array, "unsafe")


def _get_constants(array: np.ndarray) -> list[np.ndarray]:
    closed = jax.make_jaxpr(lambda: array)()
    literals = [atom.val for atom in closed.jaxpr.outvars if hasattr(atom, "val")]
    return [x for x in (*closed.consts, *literals) if isinstance(x, np.ndarray)]
