"""Hints that end a fused loop: one for a CPU, and one for an accelerator.

A CPU overlaps the passes of a short loop but not of a very long one, and XLA recomputes a long
expression in every loop that reads it. On a GPU each extra loop is one more kernel launch.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

_LARGE = 2**16  # elements, from which bytes cost more than launches


def stage(value: Array) -> Array:
    """`value`, which a CPU computes whole before anything reads it."""
    return _stage_p.bind(jnp.asarray(value))


def isolate(value: Array) -> Array:
    """`stage` for integers that must never be fused, even where that takes a branch."""
    return _isolate_p.bind(value)


def settle(value: Array) -> Array:
    """`value`, which an accelerator writes once if it is large, and does not compute again."""
    return _settle_p.bind(value)


def identity_primitive(name: str) -> core.Primitive:
    """A primitive that returns its operand, and has no derivative yet."""
    primitive = core.Primitive(name)
    primitive.def_impl(lambda value: value)
    primitive.def_abstract_eval(lambda value: value)
    batching.primitive_batchers[primitive] = lambda values, dims: (primitive.bind(*values), dims[0])
    mlir.register_lowering(primitive, lambda _, value: [value])
    return primitive


def _if_large(value: Array) -> Array:
    return lax.optimization_barrier(value) if value.size >= _LARGE else value


def _never_fused(value: Array) -> Array:
    if jax.__version_info__ >= (0, 11):
        return lax.optimization_barrier(value)
    # JAX 0.10 drops barriers before it fuses loops, but after it has simplified branches.
    return lax.cond(lax.optimization_barrier(True), lambda: value, lambda: ~value)


def _hint(
    name: str, on_cpu: Callable[..., Array], elsewhere: Callable[..., Array]
) -> core.Primitive:
    primitive = identity_primitive(name)
    ad.deflinear(primitive, lambda cotangent: [cotangent])
    mlir.register_lowering(primitive, mlir.lower_fun(elsewhere, False))
    mlir.register_lowering(primitive, mlir.lower_fun(on_cpu, False), platform="cpu")
    return primitive


_stage_p = _hint("cpu_stage", lax.optimization_barrier, lambda value: value)
_isolate_p = _hint("isolate", _never_fused, lambda value: value)
_settle_p = _hint("settle", lambda value: value, _if_large)
