"""The primitive that stands for a NumPyro statement in a traced model.

Its operands are the distribution's parameters, so they cannot leak out of a nested `jit`.
"""

import dataclasses
import enum
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import io_callback
from jax.extend import core
from jax.interpreters import batching

from smcgpu.compiler.caches import cache_per_program
from smcgpu.compiler.families.family import Family
from smcgpu.compiler.graph import Graph, Loop, Operation, Variable
from smcgpu.errors import Status
from smcgpu.kernels.numerics import Shape, real_type


class Role(enum.Enum):
    SAMPLE = "sample"
    PREDICTIVE = "predictive"
    FACTOR = "factor"
    DETERMINISTIC = "deterministic"
    KEY = "prng_key"
    CHECK = "check"  # a factor that is a fault unless it is zero
    LOOP = "loop"  # a loop that stays one, with any sites inside it
    PARAM = "param"  # marks an initial value for checking, and is then removed
    WHOLE = "whole"  # the values of a name's parts, put together


class Infer(NamedTuple):
    """What a site's `infer=` asks of the plan."""

    delay: bool | None = None
    enumerate: bool = False
    max: int | None = None


class Operands(NamedTuple):
    """A site's arrays. Each has the batch's rank, followed by its own event axes."""

    parameters: tuple[Any, ...] = ()  # arrays, or in delayed sampling symbolic values
    value: Array | None = None  # of `obs=`, a factor or a deterministic site
    mask: Array | None = None
    scale: Array | None = None
    guard: Array | None = None  # whether the branch that holds the site is taken

    def guarded(self) -> "Operands":
        """With the guard as part of the mask."""
        return self._replace(mask=both(self.mask, self.guard))


def both(one: Array | None, other: Array | None) -> Array | None:
    """The intersection of two masks, where None is everything."""
    return other if one is None else one if other is None else one & other


class Pass(NamedTuple):
    """Where a site stands in one of the loops around it."""

    length: int | None  # None for a while loop
    number: int | None  # None unless the loop is unrolled


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    name: str
    line: str
    role: Role
    shape: Shape
    dtype: Any
    family: Family | None = None  # for the roles SAMPLE and PREDICTIVE
    infer: Infer = dataclasses.field(default_factory=Infer)
    obs_gaps: bool = False  # whether its `obs=` may hold NaN
    layout: Any = None  # the tree structure of its `Operands`
    is_part: bool = False  # inside control flow, where several sites may stand for one name
    passes: tuple[Pass, ...] = ()  # outermost first
    loop: Loop | None = None
    fault: Status = Status.OK  # of a check or a loop, if it fails
    advice: str = ""  # what to do then

    def bind(self, operands: Operands) -> Array:
        leaves, layout = jax.tree.flatten(operands)
        return _site_p.bind(*leaves, site=dataclasses.replace(self, layout=layout))

    def operands(self, leaves: Sequence[Any]) -> Operands:
        return jax.tree.unflatten(self.layout, leaves)

    @property
    def batch_shape(self) -> Shape:
        return self.shape[: len(self.shape) - (self.family.event_rank if self.family else 0)]

    @property
    def has_obs(self) -> bool:
        return self.family is not None and self._slots.value is not None

    @property
    def is_masked(self) -> bool:
        return self._slots.mask is not None or self._slots.guard is not None

    @property
    def is_scaled(self) -> bool:
        return self._slots.scale is not None

    @property
    def _slots(self) -> Operands:
        return self.operands(range(self.layout.num_leaves))

    def __str__(self) -> str:
        return f"site {self.name!r} ({self.line})"


def site_of(operation: Operation) -> Site | None:
    return operation.params["site"] if operation.primitive is _site_p else None


def site_operation(site: Site, operands: Operands, outputs: Sequence[Variable]) -> Operation:
    """`operands` holds variables. Unlike a traced site, this one can be pruned."""
    inputs, layout = jax.tree.flatten(operands)
    params = {"site": dataclasses.replace(site, layout=layout)}
    return Operation(_site_p, params, tuple(inputs), tuple(outputs))


@cache_per_program
def sites_in(graph: Graph) -> dict[Site, Variable]:
    """Each site of `graph`, in order, with the variable that holds its value."""
    return {site: op.outputs[0] for op in graph.operations if (site := site_of(op))}


def all_sites(graph: Graph) -> list[Site]:
    """Those inside loops as well."""
    return [each for site in sites_in(graph) for each in (site, *inner_sites(site))]


def inner_sites(site: Site) -> list[Site]:
    return all_sites(site.loop.body) if site.loop else []


def named_values(graph: Graph) -> dict[str, Variable]:
    """The whole value of each name that has one."""
    return {site.name: value for site, value in sites_in(graph).items() if not site.is_part}


def weighs(operation: Operation) -> bool:
    """Whether it is more than output."""
    site = site_of(operation)
    roles = (Role.SAMPLE, Role.FACTOR, Role.PREDICTIVE, Role.CHECK)
    return site is not None and any(each.role in roles for each in (site, *inner_sites(site)))


def _batch(axis: Any, operands: Any, dims: Any, *, site: Site) -> tuple[Array, int]:
    """Under the model's own `vmap` a site gains a leading axis of independent draws."""
    leading = [
        jnp.expand_dims(operand, 0) if dim is None else jnp.moveaxis(operand, dim, 0)
        for operand, dim in zip(operands, dims, strict=True)
    ]
    return _site_p.bind(*leading, site=dataclasses.replace(site, shape=(axis.size, *site.shape))), 0


def _result(*_: Any, site: Site) -> Any:
    if site.role is Role.PREDICTIVE:
        return jax.core.ShapedArray(site.batch_shape, real_type()), _effects()
    return jax.core.ShapedArray(site.shape, site.dtype), _effects()


@functools.cache
def _effects() -> Any:
    """Those of a callback. Without them `vmap` would run a `cond`'s untaken sites, unguarded."""
    return jax.make_jaxpr(lambda: io_callback(print, None))().effects


_site_p = core.Primitive("site")
_site_p.def_effectful_abstract_eval(_result)
batching.fancy_primitive_batchers[_site_p] = _batch
