"""Pass 1: run a model's function once, turning each NumPyro statement into a site of a graph."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array, lax
from numpyro.ops.pytree import PytreeTrace
from numpyro.primitives import Messenger

from smcgpu.compiler.control_flow import flatten
from smcgpu.compiler.families import read_family
from smcgpu.compiler.families.structure import WRAPPER_TYPES
from smcgpu.compiler.graph import Graph, trace
from smcgpu.compiler.lines import current_line, failing_line
from smcgpu.compiler.param_statements import (
    ParamResolver,
    check_initial_values,
    create_param_key,
    mark_initial_value,
)
from smcgpu.compiler.site import Infer, Operands, Role, Site, site_of
from smcgpu.compiler.trace_context import CACHE_EPOCH
from smcgpu.errors import ModelError, Status
from smcgpu.kernels.numerics import Shape, as_real, count_type, real_type

# A `CACHE_EPOCH` never used before keeps a jitted helper from reusing a trace made without our
# sites, or under other scopes, masks and plates.
_epochs = itertools.count()


class NotConcreteError(ModelError):
    """The model used an array where Python needs a plain number."""


def trace_sites(
    function: Callable[..., Any], *examples: Any, max_iterations: int
) -> tuple[Graph, Any]:
    """Trace `function`, which runs the user's code inside `recording`."""
    try:
        graph, output = trace(function, *examples)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError, TypeError) as error:
        if type(error) is TypeError and "concrete values" not in str(error):
            raise
        raise NotConcreteError(
            f"At {failing_line(error)}, Python "
            "needs the value of an array that is only known at run time. Write `if` as jnp.where, "
            "`and`, `or` and `not` as &, | and ~, and math or NumPy calls with jax.numpy; shapes "
            "and the lengths of loops must not depend on random values or on inputs."
        ) from error
    except Exception as error:
        if "IO effect" not in str(error):
            raise
        raise ModelError(
            f"At {failing_line(error)}, vmap is applied to a cond or a while_loop that holds "
            "sites, which JAX cannot do rightly. Use a plate with numpyro.handlers.mask, or a scan."
        ) from error
    flat = check_initial_values(flatten(graph.pruned(), max_iterations))
    return flat.pruned(keep=lambda operation: site_of(operation) is not None), output


@contextlib.contextmanager
def recording(
    params: Mapping[str, Any], *, fixed: set[str] | None = None, param_names: set[str] | None = None
) -> Iterator[None]:
    """Record NumPyro statements as sites.

    Given a set `fixed`, a name in `params` fixes its site, and is added to the set.
    `param_names` receives the name of each `numpyro.param` statement.
    """
    resolver = ParamResolver(params, set() if param_names is None else param_names)
    with contextlib.ExitStack() as stack:
        # Sites check parameters and supports themselves, alike on every version of NumPyro.
        stack.callback(
            dist.Distribution.set_default_validate_args, dist.Distribution._validate_args
        )
        dist.Distribution.set_default_validate_args(False)
        stack.enter_context(jax.default_matmul_precision("highest"))
        stack.enter_context(CACHE_EPOCH(next(_epochs)))
        stack.enter_context(_Recorder(resolver, fixed, stack))
        yield


def is_recording() -> bool:
    return CACHE_EPOCH.value is not None


def require(name: str, holds: Array, status: Status, advice: str) -> None:
    """Fail a particle unless `holds`. It is a site, so that masks and branches apply to it."""
    if is_recording():
        unit = dist.Unit(jnp.where(holds, 0.0, -jnp.inf))
        numpyro.sample(name, unit, obs=jnp.empty(0), infer={"check": (status, advice)})
    elif not isinstance(holds, jax.core.Tracer) and not holds:
        raise ModelError(f"{advice}.")


class _Recorder(Messenger):
    def __init__(
        self, resolver: ParamResolver, fixed: set[str] | None, stack: contextlib.ExitStack
    ):
        super().__init__()
        self.resolver, self.params = resolver, resolver.params
        self.fixed, self.stack = fixed, stack
        self.keys, self.marks = itertools.count(), itertools.count()
        self.has_random_keys = False
        self.passes: list[_ScanPass] = []

    def process_message(self, msg: dict[str, Any]) -> None:
        msg["stop"] = True  # handlers around the call to smcgpu do not reach into the model
        kind, name = msg["type"], msg.get("name", "")
        line = current_line()
        if kind == "sample" and self.fixed is not None and name in self.params:
            self.fixed.add(name)
            msg["value"] = _fixed(name, line, msg, self.params[name])
        elif kind == "sample":
            name += f" {next(self.keys)}" if {"predictive", "check"} & set(msg["infer"]) else ""
            for each in self.passes:
                msg["value"] = each.own_part(msg)
            msg["value"] = _sample(name, line, msg)
        elif kind == "deterministic":
            _deterministic(name, line, msg["value"])
        elif kind == "prng_key" and msg["kwargs"]["rng_key"] is None:
            msg["value"] = self._create_key(line)
        elif kind == "param":
            msg["value"] = self.resolver.resolve_value(msg)
            if self.has_random_keys and name not in self.params:
                mark_initial_value(f"param {next(self.marks)}", line, msg["value"])
        elif kind == "plate" and msg["value"] is None:
            raise ModelError(
                f"Plate {name!r} ({line}) subsamples, which would bias the weights. "
                "Leave out subsample_size."
            )
        elif kind == "control_flow":
            # NumPyro would hide the body from all handlers, and hand them its trace afterwards.
            nothing = PytreeTrace({})
            if "history" in msg["kwargs"]:
                carry, outputs = self._scan(msg["kwargs"]["substitute_stack"], *msg["args"])
                msg["value"] = (None, None, carry), (nothing, outputs)
            else:
                msg["value"] = lax.cond(*msg["args"]), nothing
        self.stack.enter_context(CACHE_EPOCH(next(_epochs)))

    def _create_key(self, line: str) -> Array:
        site = Site(f"prng_key {next(self.keys)}", line, Role.KEY, (2,), jnp.uint32)
        if module_name := self.resolver.uninitialized_module:
            return create_param_key(module_name)
        self.has_random_keys = True
        return jax.random.wrap_key_data(site.bind(Operands()), impl="threefry2x32")

    def _scan(
        self, given: Any, body: Callable[..., Any], first: Any, xs: Any, length: Any, reverse: bool
    ) -> Any:
        length = len(jax.tree.leaves(xs)[0]) if length is None else length

        def counted(carry: Any, x: Any) -> Any:
            number, state = carry
            self.passes.append(_ScanPass([source for _, source in given], number, length))
            state, output = body(state, x)
            self.passes.pop()
            return (number + 1, state), output

        # Unlike `xs` and the outputs, NumPyro indexes the values of sites by iteration.
        def reorder(tree: Any) -> Any:
            return jax.tree.map(lambda x: x[::-1], tree) if reverse else tree

        (_, last), outputs = lax.scan(counted, (0, first), reorder(xs), length)
        return last, reorder(outputs)


class _ScanPass(NamedTuple):
    """One pass of NumPyro's scan, for all of whose passes a handler around it may give values."""

    sources: list[Any]  # dicts of values, or functions of a site
    number: Array
    length: int

    def own_part(self, msg: dict[str, Any]) -> Any:
        value, rank = msg["value"], len(msg["fn"].shape(msg["kwargs"]["sample_shape"]))
        given = any(
            (source(msg) if callable(source) else source.get(msg["name"])) is not None
            for source in self.sources
        )
        if not given or jnp.ndim(value) <= rank:
            return value
        if len(value) > self.length:
            raise ModelError(
                f"{msg['name']!r} is given {len(value)} values, in a scan of {self.length}."
            )
        if len(value) == self.length:
            return jnp.asarray(value)[self.number]
        return as_real(value).at[self.number].get(mode="fill")  # later ones are missing


def _sample(name: str, line: str, msg: dict[str, Any]) -> Array:
    outer, obs = msg["fn"], msg["value"]
    shape = _value_shape(name, line, outer.shape(msg["kwargs"]["sample_shape"]), obs)
    base, mask = peel(outer)
    # A Delta's elements are independent, however they are grouped.
    batch_rank = len(shape) - (0 if type(base) is dist.Delta else base.event_dim)

    def per_event(array: Array | None) -> Array | None:
        if array is None:
            return None
        array = _with_rank(array, len(shape))
        return array.reshape(array.shape[:batch_rank])

    scale = msg["scale"]
    scale = None if scale is None else as_real(scale)[(..., *[None] * outer.event_dim)]
    operands = Operands(mask=per_event(mask), scale=per_event(scale))
    if type(base) is dist.Unit:
        operands = operands._replace(value=_with_rank(as_real(base.log_factor), batch_rank))
        fault, advice = msg["infer"].get("check", (Status.OK, ""))
        role = Role.CHECK if fault else Role.FACTOR
        Site(name, line, role, shape[:-1], real_type(), fault=fault, advice=advice).bind(operands)
        return obs

    role = Role.PREDICTIVE if msg["infer"].get("predictive") else Role.SAMPLE
    if type(base) is dist.Delta and role is Role.SAMPLE and _may_be_nonzero(base.log_density):
        # NumPyro adds `log_density` to the joint density of a latent site as well.
        event_size = max(math.prod(base.event_shape), 1)
        terms = as_real(base.log_density)[(..., *[None] * base.event_dim)] / event_size
        factor = Site(f"{name} log_density", line, Role.FACTOR, shape, real_type())
        factor.bind(operands._replace(value=_with_rank(terms, batch_rank)))
        base = dist.Delta(base.v, event_dim=base.event_dim)

    family, parameters = read_family(base, shape[:batch_rank])
    if not family.opaque:
        ranks = family.ranks or [0] * len(parameters)
        parameters = tuple(map(_with_rank, parameters, (batch_rank + rank for rank in ranks)))
    value = None if obs is None else jnp.broadcast_to(jnp.asarray(obs), shape)
    operands = operands._replace(parameters=parameters, value=value)
    dtype = family.dtype or (count_type() if family.discrete else real_type())
    infer = _infer(name, line, msg["infer"])
    gaps = role is Role.SAMPLE and _may_have_gaps(obs)
    result = Site(name, line, role, shape, dtype, family, infer, gaps).bind(operands)
    if role is Role.PREDICTIVE:
        return result
    if obs is None:
        is_boolean = type(base) is dist.Delta and jnp.asarray(base.v).dtype == bool
        return result.astype(bool) if is_boolean else result
    return _impute_obs(obs, result) if gaps else jnp.asarray(obs)


def _impute_obs(obs: Any, site_value: Array) -> Array:
    """`obs` in its own shape and dtype, as NumPyro returns it, with NaN replaced by draws."""
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(obs))
    obs = jnp.asarray(obs)
    # A constant that is known to be missing gives each element of the batch its own draw.
    if is_traced and obs.shape != site_value.shape:
        sizes = _with_rank(obs, site_value.ndim).shape
        site_value = site_value[tuple(map(slice, sizes))].reshape(obs.shape)
    if jnp.issubdtype(site_value.dtype, jnp.floating):
        return site_value
    return jnp.where(jnp.isnan(obs), site_value.astype(obs.dtype), obs)


def _may_be_nonzero(array: Any) -> bool:
    return isinstance(array, jax.core.Tracer) or bool(np.any(np.asarray(array)))


def _infer(name: str, line: str, given: Mapping[str, Any]) -> Infer:
    # NumPyro's own enumerate="parallel" is meant for its algorithms, and is left to them.
    infer = Infer(given.get("delay"), given.get("enumerate") is True, given.get("max"))
    whole = infer.max is None or (isinstance(infer.max, int | np.integer) and infer.max >= 0)
    if (
        infer.delay not in (None, True, False)
        or not whole
        or (infer.delay is False and infer.enumerate)
    ):
        raise ModelError(
            f"Site {name!r} ({line}) has infer={dict(given)}. Expected delay to be True or False, "
            "max to be a plain whole number, and no enumerate beside delay=False."
        )
    return infer


def _may_have_gaps(obs: Any) -> bool:
    if obs is None or not jnp.issubdtype(jnp.result_type(jnp.asarray(obs)), jnp.floating):
        return False
    return any(isinstance(x, jax.core.Tracer) or np.isnan(x).any() for x in jax.tree.leaves(obs))


def _deterministic(name: str, line: str, tree: Any) -> None:
    for path, leaf in jax.tree.leaves_with_path(tree):
        value, leaf_name = jnp.asarray(leaf), name + jax.tree_util.keystr(path)
        site = Site(leaf_name, line, Role.DETERMINISTIC, value.shape, value.dtype)
        site.bind(Operands(value=value))


def _fixed(name: str, line: str, msg: dict[str, Any], given: Any) -> Array:
    value, shape = jnp.asarray(given), msg["fn"].shape(msg["kwargs"]["sample_shape"])
    if value.shape not in ((), shape):
        raise ModelError(
            f"params[{name!r}] has shape {value.shape}, but its site ({line}) has shape {shape}."
        )
    whole = getattr(msg["fn"].support, "is_discrete", True)
    return jnp.broadcast_to(value if whole else as_real(value), shape)


def peel(distribution: dist.Distribution) -> tuple[dist.Distribution, Array | None]:
    """The distribution inside any wrappers, and their mask, aligned with the whole value."""
    mask = None
    while type(distribution) in WRAPPER_TYPES:
        if type(distribution) is dist.MaskedDistribution:
            own = jnp.asarray(distribution._mask)[(..., *[None] * distribution.event_dim)]
            mask = own if mask is None else mask & own
        distribution = distribution.base_dist
    return distribution, mask


def _value_shape(name: str, line: str, shape: Shape, obs: Any) -> Shape:
    """As in NumPyro, `obs=` may hold many independent values, or one for the whole batch."""
    found = shape if obs is None else jnp.asarray(obs).shape
    with contextlib.suppress(ValueError):
        if (joint := jnp.broadcast_shapes(shape, found)) in (shape, found):
            return joint
    raise ModelError(f"Site {name!r} ({line}) has shape {shape}, but its obs has shape {found}.")


def _with_rank(array: Array, rank: int) -> Array:
    return jnp.expand_dims(array, range(rank - array.ndim)) if array.ndim < rank else array
