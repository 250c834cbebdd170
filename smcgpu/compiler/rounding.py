"""First-order error analysis of one evaluation of a traced model, for a typical particle.

Each float carries tangents in four channels. A source adds its magnitude times a fixed
pseudo-random probe, so the root mean square over a channel's probes estimates a standard deviation.
Each int32 carries the largest share of its range that the arithmetic behind it has used.
"""

import enum
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from operator import and_
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from smcgpu.compiler import primitives
from smcgpu.compiler.evaluation import Observation
from smcgpu.compiler.graph import Graph, Loop, Operation
from smcgpu.compiler.site import Role, Site, site_of
from smcgpu.compiler.site_moments import CENTER_AND_SCALE

UNIT_ERROR = 2.0**-25  # the typical relative error of rounding to float32
_EXACT_LIMIT = 2.0**24  # float32 holds every integer below this
_PROBE_COUNT = 4
_MAX_PROBE_SIZE = 4096  # elements; a larger array repeats its probes along its leading axes
_MAX_OPERAND_SIZE = 2**20  # elements; the result of an operation on more is unknown

_SUMS = frozenset(["add", "add_any", "sub", "dot_general", "reduce_sum", "cumsum"])
# These turn a small relative error of their first operand into a large one.
_AMPLIFIERS = frozenset(["sin", "cos", "tan", "rem", "log", "pow"])
_INTEGER_GROWTH = _SUMS | {"mul", "integer_pow", "square", "reduce_prod", "cumprod"}
_OTHER_SUPPORTED = _INTEGER_GROWTH | {
    *("iota", "argmax", "argmin", "reduce_max", "reduce_min", "reduce_and", "reduce_or"),
    *("scatter-add", "sort", "jit", "cond", "custom_jvp_call"),
}


class Channel(enum.IntEnum):
    ROUNDING = 0  # float32 errors in this evaluation
    NOISE = 1  # the draws of this evaluation
    SPREAD = 2  # the standard deviation of the incoming state
    MAGNITUDE = 3  # the incoming state itself, which measures contraction


class Estimate(NamedTuple):
    """A variable's typical value. An unknown variable is None instead."""

    value: Any
    tangent: Any = None  # (channels x probes, *shape); None for zero
    range_used: Any = None  # |integer| / 2**31; infinite after a negative integer exponent
    origin: Operation | None = None  # the first operation that contributed to `range_used`

    def compute_deviations(self) -> Array:
        """Return the standard deviation in each channel, shaped (channels, *shape)."""
        shape = jnp.shape(self.value)
        if self.tangent is None:
            return jnp.zeros((len(Channel), *shape))
        probes = lax.reshape(self.tangent, (len(Channel), _PROBE_COUNT, *shape))
        return lax.sqrt(lax.square(probes).mean(1))


class SiteError(NamedTuple):
    """Relative rounding errors at a site: the largest over its elements."""

    site: Site
    ratio: Array
    is_observed: bool  # if so `ratio` is relative to the noise, and otherwise to a parameter


class Analysis:
    """Evaluates graphs on `Estimate`s, and collects errors at sites and the integer ranges used.

    Args:
        data: The observations of this row, by site name.
        draws: Posterior draws that replace the typical values of latent sites.
        row_count: The length of the run, over which the incoming spread is amortised.
        tracks_rounding: False analyses only the integers.
    """

    def __init__(
        self,
        data: Mapping[str, Observation],
        draws: Mapping[str, Array],
        row_count: Any,
        tracks_rounding: bool = True,
    ) -> None:
        self.data, self.draws, self.row_count = data, draws, row_count
        self.tracks_rounding = tracks_rounding
        self.site_errors: list[SiteError] = []
        self.ranges_used: dict[int, Estimate] = {}
        self._rng = np.random.default_rng(0)

    def evaluate(self, graph: Graph, arguments: Sequence[Estimate | None]) -> list[Estimate | None]:
        outputs = list(map(_lift, graph.evaluate(arguments, self._apply)))
        self._record_ranges(outputs)
        return outputs

    def perturb(self, estimate: Estimate, channel: Channel, magnitude: Any) -> Estimate:
        """Add an independent error with standard deviation `magnitude` to each element."""
        if not self.tracks_rounding:
            return estimate
        shape = probe_shape = jnp.shape(estimate.value)
        for axis in range(len(shape)):
            if math.prod(probe_shape) > _MAX_PROBE_SIZE:
                probe_shape = (1,) * (axis + 1) + shape[axis + 1 :]
        probes = np.zeros((len(Channel), _PROBE_COUNT, *probe_shape), np.float32)
        draws = self._rng.standard_normal(probes.shape[1:])
        probes[channel] = draws / np.sqrt(np.square(draws).mean(0))
        full_shape = (len(Channel) * _PROBE_COUNT, *shape)
        tangent = lax.mul(
            _broadcast(probes.reshape(full_shape[0], *probe_shape), full_shape),
            _broadcast(magnitude, full_shape),
        )
        total = tangent if estimate.tangent is None else lax.add(estimate.tangent, tangent)
        return estimate._replace(tangent=total)

    def _apply(self, operation: Operation, *operands: Any) -> Sequence[Any]:
        inputs, site = list(map(_lift, operands)), site_of(operation)
        unknown = [None] * len(operation.outputs)
        if site and site.loop:
            carry = self._evaluate_loop(site.loop, site.operands(inputs).parameters)
            return [None, *carry, *unknown][: len(unknown)]
        if site:
            self._record_ranges(inputs)
            return [self._evaluate_site(site, inputs)]
        if loop := operation.loop():
            return [*self._evaluate_loop(loop, inputs), *unknown][: len(unknown)]
        if any(each is None for each in inputs) or not _is_supported(operation):
            self._record_ranges(inputs)
            return unknown

        if operation.name in _AMPLIFIERS and _is_float32(inputs[0].value):
            inputs[0] = self.perturb(inputs[0], Channel.ROUNDING, _bound_error(inputs[0].value))
        outputs = _differentiate(operation.apply, inputs)
        values = [each.value for each in inputs]
        if operation.name in _SUMS and _is_float32(outputs[0].value) and self.tracks_rounding:
            error = _bound_sum_error(operation, values)
            outputs = [self.perturb(outputs[0], Channel.ROUNDING, error)]
        return self._track_range(operation, inputs, outputs)

    def _evaluate_loop(self, loop: Loop, inputs: Sequence[Any]) -> list[Estimate | None]:
        """Return the carry after one iteration, which stands for all of them."""
        fixed, carried, scanned = loop.split(inputs)
        if loop.length == 0:
            return carried
        slices = [each and _differentiate(lambda x: [x[0]], [each])[0] for each in scanned]
        return self.evaluate(loop.body, [*fixed, *carried, *slices])[: loop.carried]

    def _evaluate_site(self, site: Site, inputs: Sequence[Any]) -> Estimate | None:
        indices: Any = site.operands(range(len(inputs)))
        if site.role is Role.DETERMINISTIC:
            return inputs[indices.value]
        if site.role not in (Role.SAMPLE, Role.FACTOR) or not self.tracks_rounding:
            return None
        is_factor = site.role is Role.FACTOR
        parameters = [inputs[i] for i in ([indices.value] if is_factor else indices.parameters)]
        masks = [inputs[i] for i in (indices.mask, indices.guard) if i is not None]
        observation = None if is_factor else self._get_observation(site, indices.value, inputs)
        observed = observation and Estimate(observation.value.astype(site.dtype))
        if any(each is None for each in (*parameters, *masks)):
            return observed

        typical, ratios = self._draw_typical_value(site, parameters, observation)
        for ratio, is_observed in ratios:
            is_counted = functools.reduce(
                and_, (jnp.any(x.value) for x in masks), jnp.isfinite(ratio)
            )
            largest = jnp.max(jnp.where(is_counted, ratio, 0.0), initial=0)
            self.site_errors.append(SiteError(site, largest, is_observed))
        if observation is None or observed is None or typical is None:
            return observed or typical
        is_present = observation.value == observation.value
        if observation.present is not None:
            is_present &= observation.present
        return _differentiate(lambda x: [jnp.where(is_present, observed.value, x)], [typical])[0]

    def _draw_typical_value(
        self, site: Site, parameters: Sequence[Estimate], observation: Observation | None
    ) -> tuple[Estimate | None, list[tuple[Array, bool]]]:
        """Also return the site's relative errors, each with `SiteError.is_observed`."""
        describe = CENTER_AND_SCALE.get(site.family) if site.family else None
        if site.family is None or describe is None or site.family.discrete:
            ratios = [(_compare_with_size(x), False) for x in parameters if x.tangent is not None]
            if describe is None:
                return None, ratios
            mean = describe(*(_to_float(each.value) for each in parameters))[0]
            return Estimate(_broadcast(jnp.round(mean), site.shape).astype(site.dtype)), ratios

        center, scale = _differentiate(
            lambda *values: [_broadcast(x, site.shape) for x in describe(*values)], parameters
        )
        ratios = []
        if parameters[-1].tangent is not None:  # the last parameter sets the scale
            ratios.append((scale.compute_deviations()[Channel.ROUNDING] / scale.value, False))
        if observation is not None:
            ratios.append((self._compare_with_noise(observation.value, center, scale), True))
        error = jnp.where(scale.value > 0, _bound_error(center.value), 0.0)
        typical = self.perturb(center, Channel.NOISE, scale.value)
        return self.perturb(typical, Channel.ROUNDING, error), ratios

    def _get_observation(self, site: Site, obs_index: int | None, inputs: Sequence[Any]) -> Any:
        if obs_index is not None:
            value = inputs[obs_index] and inputs[obs_index].value
            observation = None if value is None else Observation(value, None)
        elif site.name in self.data:
            index = tuple(each.number or 0 for each in site.passes)
            observation = jax.tree.map(lambda x: x[index], self.data[site.name])
        elif site.name in self.draws and self.draws[site.name].shape == site.shape:
            observation = Observation(self.draws[site.name], None)
        else:
            observation = None
        return jax.tree.map(lambda x: jnp.broadcast_to(x, site.shape), observation)

    def _compare_with_noise(self, value: Array, center: Estimate, scale: Estimate) -> Array:
        rounding, noise, spread, _ = center.compute_deviations()
        variance = lax.square(scale.value) + lax.square(noise) + lax.square(spread) / self.row_count
        return lax.max(rounding, _bound_error(_to_float(value))) * lax.rsqrt(variance)

    def _track_range(
        self, operation: Operation, inputs: Sequence[Estimate], outputs: list[Estimate]
    ) -> list[Estimate]:
        """Defer the report of an overflow, since a later selection may discard the value."""
        sources = [each for each in inputs if each.range_used is not None]
        is_selection = operation.name == "select_n"
        is_transparent = is_selection or operation.name == "convert_element_type"
        if len(outputs) != 1 or not (operation.outputs[0].dtype == np.int32 or is_transparent):
            self._record_ranges(sources)
            return outputs
        shape, own = operation.outputs[0].shape, _measure_range(operation, inputs)
        if not sources:
            return (
                outputs if own is None else [outputs[0]._replace(range_used=own, origin=operation)]
            )
        if is_selection:
            self._record_ranges(inputs[:1])
            cases = [0.0 if each.range_used is None else each.range_used for each in inputs[1:]]
            used = lax.select_n(inputs[0].value, *(_broadcast(case, shape) for case in cases))
        else:
            is_elementwise = operation.name in primitives.ELEMENTWISE
            used = jnp.zeros(()) if own is None else own
            for each in sources:
                share = each.range_used if is_elementwise else jnp.max(each.range_used, initial=0)
                used = jnp.maximum(used, share)
        return [outputs[0]._replace(range_used=used, origin=sources[0].origin)]

    def _record_ranges(self, estimates: Sequence[Estimate | None]) -> None:
        for estimate in estimates:
            if estimate is not None and estimate.range_used is not None:
                self.ranges_used[id(estimate.range_used)] = estimate


def _lift(operand: Any) -> Any:
    if operand is None or isinstance(operand, Estimate):
        return operand
    return Estimate(lax.stop_gradient(operand) if isinstance(operand, jax.Array) else operand)


def _is_float32(value: Any) -> bool:
    return jax.typeof(value).dtype == np.float32


def _to_float(value: Any) -> Array:
    return value if _is_float32(value) else lax.convert_element_type(value, np.float32)


def _broadcast(value: Any, shape: tuple[int, ...]) -> Array:
    value = _to_float(value)
    if np.shape(value) == shape:
        return value
    return lax.broadcast_in_dim(value, shape, range(len(shape) - np.ndim(value), len(shape)))


def _is_supported(operation: Operation) -> bool:
    variables = (*operation.inputs, *operation.outputs)
    if not all(v.is_numeric and v.dtype.kind != "c" for v in variables):
        return False
    return max((v.size for v in variables), default=0) <= _MAX_OPERAND_SIZE and all(
        not each.has_effects
        and (
            primitives.get_rule_name(each) in primitives.ELEMENTWISE
            or each.name in _OTHER_SUPPORTED
            or primitives.is_harmless(each)
        )
        for each in (operation, *operation.nested())
    )


def _differentiate(function: Callable[..., Any], inputs: Sequence[Estimate]) -> list[Estimate]:
    """Apply `function` to the values, and its Jacobian to the tangents."""
    active = [index for index, each in enumerate(inputs) if each.tangent is not None]
    if not active:
        return list(map(Estimate, function(*(each.value for each in inputs))))

    def apply_to_active(*primals: Array) -> list[Array]:
        replaced = dict(zip(active, primals, strict=True))
        return list(function(*(replaced.get(i, each.value) for i, each in enumerate(inputs))))

    def push_forward(*tangents: Array) -> tuple[list[Array], list[Array | None]]:
        values, results = jax.jvp(apply_to_active, [inputs[i].value for i in active], [*tangents])
        return values, [each if each.dtype == np.float32 else None for each in results]

    tangents = [inputs[index].tangent for index in active]
    return list(map(Estimate, *jax.vmap(push_forward, out_axes=(None, 0))(*tangents)))


def _compare_with_size(parameter: Estimate) -> Array:
    rounding, noise, _, _ = parameter.compute_deviations()
    return rounding / (1 + abs(parameter.value) + noise)


def _bound_error(value: Any) -> Array:
    return lax.mul(lax.abs(value), np.float32(UNIT_ERROR))


def _bound_sum_error(operation: Operation, values: Sequence[Any]) -> Array:
    """Bound the error by the operands' magnitudes, so that cancellation keeps it."""
    if operation.name in primitives.ELEMENTWISE:
        first, second = (_broadcast(lax.abs(x), operation.outputs[0].shape) for x in values)
        largest, smallest = lax.max(first, second), lax.min(first, second)
        fractions = lax.max(first - lax.floor(first), second - lax.floor(second))
        is_inexact = (smallest > 0) & ((fractions > 0) | (largest >= _EXACT_LIMIT))
    else:
        values = list(map(_to_float, values))
        (largest,) = operation.apply(*map(lax.abs, values))
        is_inexact = operation.apply(*(lax.abs(lax.sign(x)) for x in values))[0] > 1
    return lax.select(is_inexact, _bound_error(largest), lax.full_like(largest, 0))


def _measure_range(operation: Operation, inputs: Sequence[Estimate]) -> Array | None:
    """Repeat an int32 operation in floats, and return |result| / 2**31."""
    if operation.outputs[0].dtype != np.int32:
        return None
    values = [each.value for each in inputs]
    if operation.name == "shift_right_logical":  # how JAX consumes an integer exponent
        return jnp.where(values[0] < 0, jnp.inf, 0.0)
    if operation.name == "shift_left":
        exact = _to_float(values[0]) * jnp.exp2(_to_float(values[1]))
    elif operation.name == "convert_element_type" and _is_float32(values[0]):
        exact = jnp.where(jnp.isfinite(values[0]), values[0], 0.0)
    elif operation.name == "dot_general":
        left, right = map(_to_float, values)
        exact = lax.dot_general(left, right, operation.params["dimension_numbers"])
    elif operation.name in _INTEGER_GROWTH:
        exact = _to_float(operation.apply(*map(_to_float, values))[0])
    else:
        return None
    return jnp.minimum(abs(exact) * 2.0**-31, 2.0)
