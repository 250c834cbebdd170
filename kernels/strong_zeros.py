"""The product of a tangent and a partial derivative, in which zero times anything is zero.

IEEE arithmetic gives NaN for 0 * inf and 0 * NaN. In the chain rule those products arise wherever
a value has no effect on the result, as in a particle of weight zero, or does not depend on the
parameter, as in `sqrt(rate * count)` at a count of zero.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from .staging import identity_primitive


def scale_tangent(
    tangent: Array, factor: Array, *, divide: bool = False, strong_zeros: bool = True
) -> Array:
    """Return `tangent * factor`, or `tangent / factor`, as a transposable function of `tangent`.

    `factor` must broadcast to the shape of `tangent`. With `strong_zeros`, the result is zero
    wherever `tangent` or the multiplier is.
    """
    factor = jnp.asarray(factor, tangent.dtype)
    factor = lax.expand_dims(factor, range(tangent.ndim - factor.ndim))
    return _scale_tangent_p.bind(tangent, factor, divide=divide, strong_zeros=strong_zeros)


def mark_pole(value: Array, pole: float) -> Array:
    """Return `value`, with a derivative of NaN wherever it equals `pole`.

    It precedes a function with an infinite slope there. For `sqrt(variance) ** 2` at a variance
    of zero, 0 * inf has a nonzero limit, which a strong zero would drop.
    """
    return _build_pole_primitive(pole).bind(value)


@functools.cache
def _build_pole_primitive(pole: float) -> core.Primitive:
    def compute_tangent(tangent: Array, value: Array) -> Array:
        return scale_tangent(tangent, jnp.where(value == pole, jnp.nan, 1.0), strong_zeros=False)

    primitive = identity_primitive("pole")
    ad.defjvp(primitive, compute_tangent)
    return primitive


def _compute_product(tangent: Array, factor: Array, *, divide: bool, strong_zeros: bool) -> Array:
    product = tangent / factor if divide else tangent * factor
    if not strong_zeros:
        return product
    return jnp.where((tangent == 0) | (jnp.isinf(factor) if divide else factor == 0), 0, product)


def _differentiate_tangent(change: Array, tangent: Array, factor: Array, **options: bool) -> Array:
    return scale_tangent(change, factor, **options)


def _differentiate_factor(change: Array, tangent: Array, factor: Array, **options: bool) -> Array:
    if options["divide"]:
        tangent = -scale_tangent(scale_tangent(tangent, factor, **options), factor, **options)
    change = jnp.broadcast_to(change, tangent.shape)
    return scale_tangent(change, tangent, strong_zeros=options["strong_zeros"])


def _transpose_product(cotangent: Any, tangent: Any, factor: Array, **options: bool) -> list[Any]:
    if type(cotangent) is ad.Zero:
        return [None, None]
    return [scale_tangent(cotangent, factor, **options), None]


def _batch_product(
    operands: Sequence[Array], axes: Sequence[int | None], **options: bool
) -> tuple[Array, int]:
    tangent, factor = (
        jnp.expand_dims(operand, 0) if axis is None else jnp.moveaxis(operand, axis, 0)
        for operand, axis in zip(operands, axes, strict=True)
    )
    shape = jnp.broadcast_shapes(tangent.shape, factor.shape)
    return scale_tangent(jnp.broadcast_to(tangent, shape), factor, **options), 0


_scale_tangent_p = core.Primitive("scale_tangent")
_scale_tangent_p.def_impl(_compute_product)
_scale_tangent_p.def_abstract_eval(lambda tangent, factor, **_: tangent)
mlir.register_lowering(_scale_tangent_p, mlir.lower_fun(_compute_product, False))
batching.primitive_batchers[_scale_tangent_p] = _batch_product
ad.primitive_transposes[_scale_tangent_p] = _transpose_product
ad.defjvp(_scale_tangent_p, _differentiate_tangent, _differentiate_factor)
