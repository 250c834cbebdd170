"""The derivative of the triangularization of a Gaussian block."""

import jax
import numpy as np
import pytest

from smcgpu.kernels.compression import compress


@pytest.mark.parametrize("block_count", [1, 3])
def test_derivative_gives_that_of_the_covariance_even_if_singular(block_count):
    generator = np.random.default_rng(0)
    rows, tangents = generator.normal(size=(2, 4, 11, 15, block_count)).astype(np.float32)
    rows[1, 3], rows[1, 7] = 0, rows[1, 2]
    rows[2] = np.eye(11, 15)[..., None]  # no reflection is needed
    rows[3] *= np.logspace(-2, 2, 15, dtype=np.float32)[:, None]

    def differentiate(rows, tangent):
        return jax.jvp(lambda rows: compress(rows, None), (rows,), (tangent,))

    factors, changes = jax.jit(jax.vmap(differentiate))(rows, tangents)
    for actual, expected in ((factors, rows), (changes, tangents)):
        actual = np.einsum("nkib,nkjb->nijb", actual, factors)
        expected = np.einsum("nikb,njkb->nijb", expected, rows)
        scale = abs(expected).max((1, 2), keepdims=True)
        np.testing.assert_allclose(actual / scale, expected / scale, atol=2e-5)


def test_batched_gradient_makes_no_call_that_a_gpu_repeats_for_each_matrix():
    gradient = jax.jit(jax.vmap(jax.grad(lambda rows: compress(rows, None).sum())))
    program = gradient.trace(np.ones((64, 11, 15, 1), np.float32))
    text = program.lower(lowering_platforms=("cuda",)).as_text()
    assert "geqrf" in text
    assert "orgqr" not in text
