"""Random functions whose values are drawn only when asked for."""

import dataclasses
import functools
from typing import Self

import jax
import jax.numpy as jnp
import numpyro
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution

from smcgpu.compiler.families import read_family
from smcgpu.compiler.tracing import peel, require
from smcgpu.errors import ModelError, Status
from smcgpu.kernels.discrete import OVERFLOW
from smcgpu.kernels.random import Counter


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RandomFunction:
    """An endless sequence or tree of independent draws, which costs one key.

    It is a pytree, so it may be part of the state. Its draws are not sites: none is marginalised,
    and a move can only replace them all.

    Example:
        >>> import jax, numpyro.distributions as dist, smcgpu
        >>> sticks = smcgpu.RandomFunction(jax.random.key(0))
        >>> bool(sticks.draw(dist.Beta(1, 2), 10**9) == sticks.draw(dist.Beta(1, 2), 10**9))
        True
    """

    key: Array

    @classmethod
    def new(cls) -> Self:
        """Inside a model, a fresh one for each particle."""
        return cls(numpyro.prng_key())

    def branch(self, *index: ArrayLike) -> Self:
        """The function under a path of whole numbers, independent of this one's other branches."""
        counter = self._counter(index).fork("branch")
        return dataclasses.replace(self, key=counter.jax_key())

    def draw(self, distribution: Distribution, *index: ArrayLike) -> Array:
        """The value at a path of whole numbers. It is the same whenever it is asked for."""
        base, shape = peel(distribution)[0], distribution.shape()
        family, parameters = read_family(base, shape[: len(shape) - base.event_dim])
        advice = f"{family.name} needs {family.requires}"
        require(
            "random function", family.valid(*parameters).all(), Status.INVALID_PARAMETER, advice
        )
        value = jnp.broadcast_to(family.draw(self._counter(index), shape, *parameters), shape)
        if family.can_overflow:
            require("random function", (value != OVERFLOW).all(), Status.COUNT_OVERFLOW, advice)
        return value

    def _counter(self, index: tuple[ArrayLike, ...]) -> Counter:
        if any(jnp.ndim(each) or jnp.result_type(each).kind not in "biu" for each in index):
            raise ModelError("A random function's index must be whole scalars. For many, use vmap.")
        return functools.reduce(Counter.fold, index, Counter.from_key(self.key))
