"""The options that every call is compiled with change no function's value."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import special

import smcgpu

FUNCTIONS = [
    *(jnp.sin, jnp.cos, jnp.tan, jnp.arcsin, jnp.arccos, jnp.arctan, jnp.sinh, jnp.cosh, jnp.tanh),
    *(jnp.arcsinh, jnp.arctanh, jnp.exp, jnp.exp2, jnp.expm1, jnp.log, jnp.log1p, jnp.sqrt),
    *(jnp.cbrt, jnp.round, jnp.floor, jax.lax.rsqrt, jax.nn.sigmoid, special.erf, special.erfc),
    *(special.erfinv, special.gammaln, special.digamma, special.i0e),
    *(lambda x: jnp.arctan2(x, 1 - x), lambda x: x**x, lambda x: x % 0.3),
]


@pytest.mark.parametrize("wide", [False, True], ids=["float32", "float64"])
def test_elementwise_functions(wide):
    def values(x):
        return [function(x) for function in FUNCTIONS]

    with jax.enable_x64(wide):
        x = jnp.linspace(0.01, 0.99, 256)
        found = jax.jit(values, compiler_options=smcgpu.COMPILER_OPTIONS)(x)
        for function, ours, plain in zip(FUNCTIONS, found, jax.jit(values)(x), strict=True):
            np.testing.assert_allclose(ours, plain, 1e-5, 1e-6, err_msg=str(function))
