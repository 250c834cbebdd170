"""Program induction: a prior over small arithmetic expressions in x, fitted to points."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array, lax

CHANCES = [0.3, 0.3, 0.2, 0.2]  # of a constant, x, a sum and a product
SUM = 2


def program(x: Array, y: Array, depth: int = 2, sd: float = 0.5) -> None:
    numpyro.sample("y", dist.Normal(expression("node", x, depth), sd), obs=y)


def expression(name: str, x: Array, depth: int) -> Array:
    """The values of a random expression. The children of "node" are "node.0" and "node.1"."""
    kind = numpyro.sample(name, dist.Categorical(jnp.array(CHANCES if depth else [0.5, 0.5])))

    def constant() -> Array:
        return jnp.full(x.shape, 1.0 + numpyro.sample(f"{name} value", dist.DiscreteUniform(0, 2)))

    def operation() -> Array:
        left, right = (expression(f"{name}.{side}", x, depth - 1) for side in range(2))
        return jnp.where(kind == SUM, left + right, left * right)

    return lax.switch(kind, [constant, lambda: x, operation][: 3 if depth else 2])
