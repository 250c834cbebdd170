"""Splitting small arrays into vectors changes nothing: random programs against `vmap`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from smcgpu.compiler import batching
from smcgpu.compiler.graph import trace
from smcgpu.compiler.primitives import fold_constants

PARTICLES = 5

# Each maps a particle's (2, 3) array, and a (3, 3) array that all share, to another (2, 3) array.
STEPS = [
    lambda x, a: jnp.tanh(x @ a),
    lambda x, a: x @ np.triu(np.ones((3, 3), "f4")),
    lambda x, a: jnp.einsum("bi,bj,ij->b", x, x, a)[:, None] / 9 + x,
    lambda x, a: jnp.roll(x, 1, axis=1) - x[::-1],
    lambda x, a: x.T.reshape(2, 3),
    lambda x, a: x[:, jnp.array([2, 0, -1])],
    lambda x, a: x.at[:, jnp.array([0, 7, 1])].get(mode="fill", fill_value=0.25),
    lambda x, a: x.at[1, ::2].set(a[0, 0]),
    lambda x, a: x.at[jnp.array([0, 0])].add(1.0),
    lambda x, a: x - x.sum(0) / 2 + x.max(),
    lambda x, a: jnp.where((x > 0).any(1, keepdims=True), x, a[:2]),
    lambda x, a: x * a[jnp.argmax(x[0])],
    lambda x, a: x[(x[0, 0] > 0).astype(int)] + x,
    lambda x, a: jnp.pad(x[:, 1:], ((0, 0), (1, 0))),
    lambda x, a: jnp.stack(jnp.unstack(x)[::-1]) + jnp.concatenate(jnp.split(x, [1], 1)[::-1], 1),
    lambda x, a: jnp.cumsum(x, 1) / 2,
    lambda x, a: jnp.sort(x) + jax.nn.softplus(-x),
    lambda x, a: jax.nn.softmax(x) + jnp.clip(x, -0.5, a[0]),
    lambda x, a: jnp.tile(x, (4, 4)).mean() + x * jnp.eye(2, 3),
    lambda x, a: jax.lax.fori_loop(0, 3, lambda i, y: jnp.sin(y + i), x),
    lambda x, a: jax.lax.scan(lambda c, row: (c + row, jnp.sin(c) * row), a[0], x, reverse=True)[1],
    lambda x, a: (
        sum(jax.lax.scan(lambda c, e: (c + 1, (c * a[0, :2], e[0] * e[1])), 0.0, (x.T, a[0]))[1]).T
    ),
    lambda x, a: jax.lax.scan(lambda c, row: (c * row, c), x, x[:0])[0],
    lambda x, a: jax.lax.scan(
        lambda c, key: (c, c * jax.random.normal(key)),
        x[0],
        jax.random.split(jax.random.key((x[0, 0] > 0).astype(int))),
    )[1],
    lambda x, a: x + x[:, :0].sum(),
    lambda x, a: jnp.linalg.solve(jnp.eye(2) + x @ x.T, x),
]


@pytest.mark.parametrize("seed", range(len(STEPS)))
def test_random_programs_match_vmap(seed):
    rng = np.random.default_rng(seed)
    chosen = [STEPS[i] for i in (*rng.integers(len(STEPS), size=2), seed, rng.integers(len(STEPS)))]
    xs, shared = (
        rng.normal(size=(PARTICLES, 2, 3)).astype("f4"),
        rng.normal(size=(3, 3)).astype("f4"),
    )

    def program(x, a):
        for step in chosen:
            x = step(x, a)
        return x

    graph = fold_constants(trace(program, xs[0], shared)[0])

    def run(xs, shared):
        batch = batching.Batch([xs], (2, 3), split=False)
        return [
            batching.run(graph, [batch, shared], [True], PARTICLES, width)[0].stacked()
            for width in (1, 36)
        ]

    expected = jax.jit(jax.vmap(program, (0, None)))(xs, shared)
    for found in jax.jit(run)(xs, shared):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)
