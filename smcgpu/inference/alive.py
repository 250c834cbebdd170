"""The alive filter's retries (Del Moral et al. 2015, "The alive particle filter")."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from smcgpu.compiler import verdict
from smcgpu.compiler.vectorised import batches_of, with_batches
from smcgpu.kernels.numerics import as_real

DEFAULT_ROUNDS = 10_000


class _Search(NamedTuple):
    rounds: Array
    found: Array
    tries: Array  # before the survivor that is one too many
    kept: Any
    verdicts: Array
    last_death: Array


def until_alive(
    attempt: Callable[[Array], tuple[Any, Array]], size: int, most_rounds: Array
) -> tuple[Any, Array]:
    """The first `size` survivors of rounds of `size + 1` independent attempts, and their verdicts.

    Weights are divided by the number of tries before one more survivor, or by all tries if the
    rounds run out first. Either way their sum is unbiased, as for any stopped binomial sample
    (Girshick, Mosteller and Savage 1946).
    """

    def another(search: _Search) -> _Search:
        made, verdicts = attempt(search.rounds)
        alive = ~verdict.is_dead(verdicts)
        ranks = search.found + jnp.cumsum(alive, dtype=np.int32)
        places = jnp.where(alive, ranks - 1, size)

        def placed(kept: Array, new: Array) -> Array:
            return kept.at[places].set(new, mode="drop")

        return _Search(
            search.rounds + 1,
            ranks[-1],
            search.tries + as_real((ranks <= size).sum()),
            with_batches(made, jax.tree.map(placed, batches_of(search.kept), batches_of(made))),
            placed(search.verdicts, verdicts),
            jnp.maximum(search.last_death, jnp.where(alive, verdict.DEAD, verdicts).max()),
        )

    zero, dead = jnp.int32(0), as_real(verdict.DEAD)
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(attempt, zero)[0])
    blank = with_batches(blank, jax.tree.map(lambda x: x[:size], batches_of(blank)))
    search = lax.while_loop(
        lambda search: (search.found <= size) & (search.rounds < most_rounds),
        another,
        _Search(zero, zero, jnp.zeros(()), blank, jnp.full(size, dead), dead),
    )
    scaled = search.verdicts + jnp.log(size / search.tries)
    return search.kept, jnp.where(jnp.arange(size) < search.found, scaled, search.last_death)
