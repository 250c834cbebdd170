"""Any other distribution, a user's own included, as a family made of its traced methods.

Its parameters are whatever arrays those methods close over. NumPyro's pytree of a distribution
would not do: it leaves out attributes that a class does not declare.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import Distribution, biject_to, constraints

from smcgpu.compiler.families import structure
from smcgpu.compiler.families.family import Family, Readers, find_reader
from smcgpu.compiler.families.membership import (
    check_membership,
    get_declared_support,
    get_enclosing_support,
)
from smcgpu.compiler.families.rewriting import rewrite_parts
from smcgpu.compiler.families.validity import check_parameters
from smcgpu.compiler.graph import trace
from smcgpu.errors import ModelError
from smcgpu.kernels.numerics import Shape, as_real, count_type, real_type
from smcgpu.kernels.random import Counter
from smcgpu.kernels.supports import REAL, Support


def read(
    base: Distribution, batch_shape: Shape, readers: Readers
) -> tuple[Family, tuple[Any, ...]]:
    distribution = rewrite_parts(base, readers).expand(batch_shape)
    name, shape, support = type(base).__name__, distribution.shape(), get_declared_support(base)
    parts = list(structure.walk_parts(base))
    parameters: list[Array] = []

    def method(verb: str, function: Callable[..., Array], *examples: Any) -> _Method:
        return _Method(f"{name} cannot be {verb}", function, examples, parameters)

    def check_batch(allow_limits: bool) -> Array:
        is_valid = check_parameters(base, readers, base.batch_shape, allow_limits=allow_limits)
        return jnp.broadcast_to(is_valid, batch_shape)

    def check_bounds(value: Array) -> Array:
        inside = check_membership(distribution, value)
        return jnp.array(True) if inside is None else inside

    sample = method("drawn", distribution.sample, jax.eval_shape(jax.random.key, 0))
    whole = support is not None and support.is_discrete
    dtype = sample.dtype or (count_type() if whole else real_type())
    discrete = not jnp.issubdtype(dtype, jnp.inexact)
    example = jax.ShapeDtypeStruct(shape, dtype)
    score = method("scored", lambda value: as_real(distribution.log_prob(value)), example)
    bounds = method("scored", check_bounds, example)
    check = method("checked", functools.partial(check_batch, False))
    check_limits = method("checked", functools.partial(check_batch, True))
    score_sampler = None
    if any(map(structure.find_sampler_class, parts)):
        sampler = rewrite_parts(base, readers, score_sampler=True).expand(batch_shape)
        score_sampler = method("scored", lambda value: as_real(sampler.log_prob(value)), example)

    def draw(counter: Counter, whole_shape: Shape, *parameters: Array) -> Array:
        lanes = whole_shape[: len(whole_shape) - len(shape)]
        keys = jax.random.split(counter.jax_key(), lanes) if lanes else counter.jax_key()
        if sample.may_loop:  # a rejection sampler need never end on an invalid parameter
            valid = check(parameters).all()
            parameters = tuple(jnp.where(valid, p, jnp.ones_like(p)) for p in parameters)
        return sample(parameters, keys)

    event_axes = range(-distribution.event_dim, 0)

    def compute_log_density(scorer: _Method, value: Array, *parameters: Array) -> Array:
        cast = value.astype(dtype)
        exact = (cast == value).all(event_axes) if discrete else True
        return jnp.where(exact, scorer(parameters, cast), -jnp.inf)

    is_singular = not discrete and not whole and structure.has_singular_density(base)
    scorable = score.error is None
    has_coordinates = scorable and support is not None and not discrete and not is_singular
    coordinates = _coordinates(distribution, method) if has_coordinates else None
    demands = dict.fromkeys(
        f"{arg} in {rule}" for part in parts for arg, rule in part.arg_constraints.items()
    )
    family = Family(
        name,
        ", ".join(demands) or "parameters whose draws are not NaN",
        valid=lambda *parameters: check(parameters),
        valid_for_scoring=lambda *parameters: check_limits(parameters),
        draw=draw,
        log_density=functools.partial(compute_log_density, score),
        sampler_log_density=score_sampler and functools.partial(compute_log_density, score_sampler),
        event_rank=distribution.event_dim,
        discrete=discrete,
        pathwise=not whole and (base.has_rsample or score.error is not None),
        dtype=dtype,
        opaque=True,
        can_overflow=support is constraints.nonnegative_integer
        and any(_can_overflow(part, readers) for part in parts),
        support=coordinates,
        scorable=scorable,
        is_singular=is_singular,
        edges=() if bounds.error else bounds.get_used_indices(),
        allows_infinite_data=type(base) is dist.IntervalCensoredDistribution,
    )
    return family, tuple(parameters)


def _can_overflow(part: Distribution, readers: Readers) -> bool:
    reader = find_reader(part, readers)
    return reader is not None and reader(part)[0].can_overflow


def _coordinates(distribution: Distribution, method: Callable[..., "_Method"]) -> Support | None:
    """NumPyro's bijection onto the support, if it has one."""
    if distribution.support in (constraints.real, constraints.real_vector):
        return REAL
    try:
        transform = biject_to(get_enclosing_support(distribution))
    except NotImplementedError:
        return None

    def log_slope(x: Array) -> Array:
        slopes = transform.log_abs_det_jacobian(x, transform(x))
        return jnp.sum(slopes, range(len(distribution.batch_shape), jnp.ndim(slopes)))

    shape = distribution.shape()
    value, point = (
        jax.ShapeDtypeStruct(s, real_type()) for s in (shape, transform.inverse_shape(shape))
    )
    maps = [
        method("moved", function, example)
        for function, example in ((transform, point), (transform.inv, value), (log_slope, point))
    ]
    if any(each.error for each in maps):
        return None
    return Support(*(lambda x, *parameters, each=each: each(parameters, x) for each in maps))


class _Method:
    """A traced closure. It appends the arrays that it closes over to `parameters`."""

    def __init__(
        self,
        refusal: str,
        function: Callable[..., Array],
        examples: tuple[Any, ...],
        parameters: list[Array],
    ) -> None:
        self.refusal, self.dtype, self.may_loop = refusal, None, False
        self.error: Exception | None = None
        try:
            graph, output = trace(lambda *xs: function(*xs), *examples)
        except Exception as error:  # a fault only if the run turns out to need this method
            self.error = error
            return
        self.graph, captured = graph.opened()
        self.own = slice(len(parameters), len(parameters) + len(captured))
        self.dtype, self.may_loop = output.dtype, graph.has_loop()
        parameters.extend(captured)

    def get_used_indices(self) -> tuple[int, ...]:
        """The indices in `parameters` of the arrays on which the result depends."""
        used = self.graph.pruned().used
        pairs = zip(range(self.own.start, self.own.stop), self.graph.inputs, strict=False)
        return tuple(index for index, variable in pairs if variable in used)

    def __call__(self, parameters: tuple[Array, ...], *arguments: Array) -> Array:
        if self.error is not None:
            cause = str(self.error).partition("\n")[0] or "it lacks the method"
            raise ModelError(f"{self.refusal}: {cause}") from self.error

        def evaluate(*operands: Array) -> Array:
            return jnp.asarray(self.graph.evaluate(operands)[0])

        # Under the model's own `vmap`, every operand has the same number of extra leading axes.
        operands = (*parameters[self.own], *arguments)
        inputs = zip(operands, self.graph.inputs, strict=True)
        lanes = [operand.shape[: operand.ndim - len(traced.shape)] for operand, traced in inputs]
        if not any(lanes):
            return evaluate(*operands)
        shape = jnp.broadcast_shapes(*lanes)
        cores = [variable.shape for variable in self.graph.inputs]
        flat = [
            jnp.broadcast_to(operand, shape + core).reshape(math.prod(shape), *core)
            for operand, core in zip(operands, cores, strict=True)
        ]
        return jax.vmap(evaluate)(*flat).reshape(shape + self.graph.outputs[0].shape)
