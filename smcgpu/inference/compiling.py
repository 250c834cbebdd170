"""Compile a whole call, with the options that suit particles where JAX lets a callee choose."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.extend import core

_Result = TypeVar("_Result")

# XLA keeps to 256-bit vectors unless asked. A processor without wider ones is unaffected.
# With wider ones, JAX 0.10 and 0.11 compute the arctangent wrongly.
COMPILER_OPTIONS: dict[str, Any] = (
    {"xla_cpu_prefer_vector_width": 512} if jax.__version_info__ >= (0, 12, 2) else {}
)
outermost_jit = functools.partial(jax.jit, compiler_options=COMPILER_OPTIONS)


def compiled(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """Like `jax.jit`. Only an outermost `jit` may set options, so a nested call goes without."""
    outermost, nested = outermost_jit(function), jax.jit(function)

    def call(*arguments: Any) -> _Result:
        return (outermost if is_outermost() else nested)(*arguments)

    return call


def is_outermost() -> bool:
    """Whether no transformation is tracing the caller."""
    current = core.get_opaque_trace_state()
    with jax.core.eval_context():
        return bool(current == core.get_opaque_trace_state())
