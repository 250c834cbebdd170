"""Keep a model's NumPy constants in the right type when a call switches to 64 bits.

JAX 0.10 to 0.12 convert a NumPy array once, and reuse the conversion for as long as any cached
trace refers to it, whatever `jax_enable_x64` has become. Only `jax.clear_caches` releases those.
"""

import contextvars
import gc
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

_Result = TypeVar("_Result")


class _Monitor(NamedTuple):
    rejects_32_bits: bool
    references: list[weakref.ref[np.ndarray]]


class _StaleConstantError(Exception):
    """A 64-bit trace has a 32-bit constant, which may be an earlier trace's conversion."""


_monitor = contextvars.ContextVar[_Monitor | None]("monitor", default=None)


def register_constant(value: Any) -> None:
    """Report a constant of a jaxpr to the enclosing `trace_in_isolation`, if there is one."""
    monitor = _monitor.get()
    if monitor is None or not isinstance(value, np.ndarray) or not value.ndim:
        return
    if monitor.rejects_32_bits and value.dtype in (np.float32, np.int32):
        raise _StaleConstantError
    if value.dtype in (np.float64, np.int64):
        monitor.references.append(weakref.ref(value))


def trace_in_isolation(trace: Callable[[], _Result]) -> _Result:
    """Run a 64-bit `trace` that neither reads 32-bit conversions nor leaves 64-bit ones behind."""
    references: list[weakref.ref[np.ndarray]] = []
    token = _monitor.set(_Monitor(True, references))
    try:
        try:
            return trace()
        except _StaleConstantError:
            _monitor.set(_Monitor(False, references))
        _release_conversions()
        return trace()
    finally:
        _monitor.reset(token)
        if _is_any_alive(references):
            gc.collect()
        if _is_any_alive(references):
            _release_conversions()


def _is_any_alive(references: list[weakref.ref[np.ndarray]]) -> bool:
    return any(reference() is not None for reference in references)


def _release_conversions() -> None:
    jax.clear_caches()
    gc.collect()
