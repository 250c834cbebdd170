"""The parameters that `fit` searches over, as one unconstrained vector."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array
from numpyro.distributions import biject_to, constraints

from smcgpu.compiler.identity import Identity, identify_function
from smcgpu.compiler.skeleton import Skeleton
from smcgpu.errors import ModelError
from smcgpu.kernels.numerics import as_real


@dataclasses.dataclass(frozen=True, eq=False)
class Space:
    """A site of `prior` is kept to its support, which may depend on the other parameters."""

    prior: Callable[[], Any] | None
    constraints: Mapping[str, Any]
    structure: Any
    shapes: tuple[tuple[int, ...], ...]  # of the unconstrained arrays
    units: tuple[float, ...] | None = None  # by which each coordinate is multiplied
    prior_identity: Identity | None = None  # of the traced map from positions to values

    @staticmethod
    def of(prior: Any, limits: Mapping[str, Any], params: Any, start: Mapping[str, Any]) -> "Space":
        free = Space(prior, limits, None, ())._unconstrained(params, start)
        leaves, structure = jax.tree.flatten(free)
        return Space(prior, limits, structure, tuple(map(np.shape, leaves)))

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Space) and self._identity == other._identity

    def position(self, params: Any, values: Mapping[str, Any]) -> Array:
        free = self._unconstrained(params, values)
        for name, each in free.items():
            leaves = [x for x in jax.tree.leaves(each) if not isinstance(x, jax.core.Tracer)]
            if not all(np.isfinite(x).all() for x in leaves):
                raise ModelError(
                    f"start[{name!r}] must be finite, and strictly inside its support."
                )
        position = jnp.concatenate([jnp.ravel(x) for x in jax.tree.leaves(free)])
        return position / as_real(np.array(self.units)) if self.units else position

    def list_coordinate_names(self) -> list[str]:
        """Return the name in `start` that each coordinate belongs to."""
        sizes = jax.tree.unflatten(self.structure, list(map(math.prod, self.shapes)))
        return [name for name in sizes for _ in range(sum(jax.tree.leaves(sizes[name])))]

    def identify_supports(self, skeleton: Skeleton, arrays: Any, position: Array) -> "Space":
        """Return a space that differs from this one's earlier versions if `prior` has been edited.

        A site that is searched over leaves no trace of its support in the plan.
        """
        if self.prior is None:
            return self
        identity = identify_function(
            lambda arrays, position: self.values(skeleton.fill(arrays), position), arrays, position
        )
        return dataclasses.replace(self, prior_identity=identity)

    def rescale_coordinates(self, factors: np.ndarray) -> "Space":
        """Return the space in which a position is this one's divided by `factors`."""
        return dataclasses.replace(self, units=tuple((factors * (self.units or 1)).tolist()))

    def values(self, params: Any, position: Array) -> dict[str, Any]:
        position = position * as_real(np.array(self.units)) if self.units else position
        ends = itertools.pairwise(itertools.accumulate(map(math.prod, self.shapes), initial=0))
        parts = [
            position[a:b].reshape(shape) for (a, b), shape in zip(ends, self.shapes, strict=True)
        ]
        free = jax.tree.unflatten(self.structure, parts)
        return self._mapped(params, free, lambda transform, x: (transform(x),) * 2)

    def scales(self, params: Any, position: Array) -> Array:
        """A natural unit for each coordinate: 1 on a log or a logit scale, or else its own size."""
        values = self.values(params, position)
        plain = self._mapped(
            params, values, lambda transform, x: (x, transform.inv(x) * 0 + _is_real(transform))
        )
        flags = jnp.concatenate([jnp.ravel(x) for x in jax.tree.leaves(plain)])
        return jnp.maximum(flags * abs(position), 1.0)

    @property
    def _identity(self) -> Any:
        return (
            id(self.prior),
            tuple((n, id(c)) for n, c in self.constraints.items()),
            self.structure,
            self.shapes,
            self.units,
            self.prior_identity and self.prior_identity.program,
        )

    def _unconstrained(self, params: Any, values: Mapping[str, Any]) -> dict[str, Any]:
        reals = jax.tree.map(lambda x: as_real(jnp.asarray(x)), dict(values))
        return self._mapped(params, reals, lambda transform, x: (x, transform.inv(x)))

    def _mapped(
        self, params: Any, given: dict[str, Any], convert: Callable[..., Any]
    ) -> dict[str, Any]:
        """`convert(transform, array)` gives its constrained value, and what to return for it."""
        found: dict[str, Any] = {}

        def settle(site: dict[str, Any]) -> Any:
            name = site["name"]
            if site["type"] != "sample" or name not in given:
                return params.get(name) if site["type"] in ("sample", "param") else None
            support = self.constraints.get(name, site["fn"].support)
            if support.is_discrete:
                raise ModelError(f"fit cannot search over the discrete {name!r}. Fix it in params.")
            value, found[name] = convert(biject_to(support), given[name])
            return value

        if self.prior is not None:
            with numpyro.handlers.block():
                numpyro.handlers.substitute(self.prior, substitute_fn=settle)()
        for name in given.keys() - found.keys():
            transform = biject_to(self.constraints.get(name, constraints.real))
            found[name] = jax.tree.map(lambda x, own=transform: convert(own, x)[1], given[name])
        return found


def _is_real(transform: Any) -> bool:
    return getattr(transform.codomain, "base_constraint", transform.codomain) is constraints.real
