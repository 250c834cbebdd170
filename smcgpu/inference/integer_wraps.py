"""Detect an int32 state that wraps in the middle of a filter under the caller's own `jit`.

The audit sees only the first and last states there. A wrap changes a value by nearly 2**32, so
following one particle through all rows finds it, at no cost per particle.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from smcgpu.compiler import verdict
from smcgpu.compiler.batching import Batch
from smcgpu.compiler.particle import Row
from smcgpu.errors import Status
from smcgpu.inference.audit import Finding, apply_finding
from smcgpu.inference.population import Population
from smcgpu.inference.watching import Watched, Watching
from smcgpu.kernels.random import Counter
from smcgpu.results.outcome import SiteLabel
from smcgpu.results.types import FilterResult


class WrapCheckingFilter(Watching):
    """A filter that fails with `COUNT_OVERFLOW` if an element of its state changes by 2**31."""

    def advance(self, now: Watched, row: Row, counter: Counter) -> tuple[Watched, dict[str, Any]]:
        following, outputs = super().advance(now, row, counter)
        return following, outputs | {"integers": self._read_integers(now.population)}

    def finish(self, last: Watched, outputs: dict[str, Any]) -> FilterResult:
        earlier, final = outputs.pop("integers"), self._read_integers(last.population)
        result = super().finish(last, outputs)
        if final is None:
            return result
        values = jnp.vstack([earlier, final])
        has_wrapped = (abs(jnp.diff(values, axis=0)) > 2.0**31).any()
        status = jnp.where(has_wrapped, Status.COUNT_OVERFLOW, 0).astype(np.int32)
        finding = Finding(status, jnp.int32(0), (SiteLabel("", "", "", "the state"),))
        return apply_finding(result, finding, can_promote=False)

    def _read_integers(self, population: Population) -> Array | None:
        """Return the first particle's int32 state as a vector of floats, or NaN if it is dead."""
        leaves = jax.tree.leaves(self.settings.plan.stages.state)
        parts = []
        for leaf, array in zip(leaves, population.particles.arrays, strict=False):
            if leaf.dtype == np.int32 and isinstance(array, Batch):
                parts += [part[0].ravel() for part in array.parts]
            elif leaf.dtype == np.int32 and isinstance(array, jax.Array):
                parts.append(array.ravel())
        if not parts:
            return None
        is_dead = verdict.failed(population.weights.log[0])
        return jnp.where(is_dead, jnp.nan, jnp.concatenate(parts).astype(np.float32))
