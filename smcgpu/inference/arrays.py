"""Users' numbers, from NumPy, pandas, JAX or lists, as arrays of the working precision.

Concrete values stay on the host, where checking them costs no compilation.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from smcgpu.errors import ModelError, describe_row
from smcgpu.inference.precision import is_float64_enabled, request_float64
from smcgpu.kernels.numerics import count_type, real_type

_ROUNDING_ALLOWED = 0.01  # of a series' mean difference between rows
_MAX_MAGNITUDE = 1e17  # whose square, or that of its reciprocal, is still well inside float32
_FLOAT64_NOISE = 1e-13  # a relative error that float64 arithmetic alone can explain
_FLOAT32_ROUNDING = 2.0**-24  # the largest relative error
_NOISE_BITS = 3  # significant bits of a difference between rounding errors


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def to_array(label: str, value: Any) -> Any:
    """A traced array, or a NumPy array of numbers in their original precision."""
    if is_traced(value) or (isinstance(value, jax.Array) and value.dtype.kind not in "biuf"):
        return value
    if isinstance(value, list | tuple) and any(map(is_traced, jax.tree.leaves(value))):
        return jnp.asarray(value)
    try:
        if np.ma.isMaskedArray(value):
            return np.ma.filled(value.astype(float), np.nan)
        array = np.asarray(value)
        if array.dtype == object and hasattr(value, "isna"):  # pandas' nullable types
            array = np.where(value.isna(), np.nan, array)
        if array.dtype.kind not in "biufO":
            raise TypeError(f"its type is {array.dtype}")
        return array.astype(float) if array.dtype == object else array
    except (TypeError, ValueError) as error:
        raise ModelError(f"{label} must be an array of numbers: {error}.") from None


def narrow(label: str, array: Any) -> Any:
    """Cast to the default real or integer type, so that one compiled program serves any source."""
    if not isinstance(array, np.ndarray) or array.dtype == bool:
        return array
    if array.dtype.kind in "iu":
        if fits_count(array):
            return array.astype(count_type(), copy=False)
        request_float64(f"{label} is too large for int32")
    try:
        with np.errstate(over="raise"):
            return array.astype(real_type(), copy=False)
    except FloatingPointError:
        _require_float64(label, f"is too large for {real_type()}")
        with np.errstate(over="ignore"):
            return array.astype(real_type())


def narrow_series(label: str, series: Any) -> Any:
    narrowed = narrow(label, series)
    if isinstance(series, np.ndarray) and series.size:
        _check_resolution(label, series)
    return narrowed


def narrow_parameter(label: str, value: Any) -> Any:
    if isinstance(value, float) and math.isfinite(value) and value:
        _check_magnitude(label, abs(value))
        distance = abs(value / (round(value) or math.inf) - 1)
        if _FLOAT64_NOISE < distance < _FLOAT32_ROUNDING:  # as in 1 - 1e-9
            request_float64(f"float32 would round {label} to an integer")
    return narrow(label, to_array(label, value))


def widen(array: Any) -> Any:
    """Cast a JAX array of float32 or int32 to the default type, which may have 64 bits."""
    default_type = real_type() if array.dtype == np.float32 else count_type()
    is_narrow = array.dtype in (np.float32, np.int32) and array.dtype != default_type
    return array.astype(default_type) if is_narrow else array


def fits_count(array: np.ndarray) -> bool:
    limits = np.iinfo(count_type())
    return not array.size or bool(limits.min <= array.min() and array.max() <= limits.max)


def _require_float64(label: str, problem: str) -> None:
    if is_float64_enabled():
        raise ModelError(f"{label} {problem}. Subtract a baseline, or change its unit.")
    request_float64(f"{label} {problem}", failure_location=label)


def _check_magnitude(label: str, magnitude: float) -> None:
    if 0 < magnitude < 1 / _MAX_MAGNITUDE or _MAX_MAGNITUDE < magnitude < math.inf:
        request_float64(f"the square of {label} is outside the range of float32")


def _check_resolution(label: str, series: np.ndarray) -> None:
    """Require float64 for a series whose differences between rows are lost in rounding."""
    if series.dtype.kind in "iu":  # it keeps its type, but the model may convert it to a float
        if is_float64_enabled() and fits_count(series):
            return
    elif series.dtype.kind != "f" or series.dtype == real_type():
        return
    columns = series.reshape(len(series), -1).astype(float, copy=False)
    maxima, minima = np.fmax.reduce(columns).tolist(), np.fmin.reduce(columns).tolist()
    magnitudes = [max(high, -low) for high, low in zip(maxima, minima, strict=True)]
    _check_magnitude(label, max(filter(math.isfinite, magnitudes), default=0))
    # The mean difference is at least the range over the length, which clears most columns.
    bound = float(np.finfo(real_type()).eps) * len(series) / _ROUNDING_ALLOWED
    for index, (high, low, magnitude) in enumerate(zip(maxima, minima, magnitudes, strict=True)):
        if not high > low or bound * magnitude < high - low:
            continue
        column = columns[:, index]
        values = column[np.isfinite(column)]
        differences = abs(np.diff(values))
        differences = differences[differences > 0]
        with np.errstate(over="ignore"):
            error = abs(values - values.astype(real_type())).max(initial=0)
        if not differences.size or error <= _ROUNDING_ALLOWED * differences.mean():
            continue
        if series.dtype.kind in "iu" and fits_count(series):
            request_float64(f"{label} changes by too little for float32")
        elif not _is_rounding_noise(values, differences):
            _require_float64(label, f"changes by too little for {real_type()}")


def _is_rounding_noise(values: np.ndarray, differences: np.ndarray) -> bool:
    """Whether `values` are one constant plus float64 errors, as the steps of a time grid are.

    Such errors have no trend, and are small multiples of a power of two.
    """
    mantissas = np.frexp(differences)[0] * 2**_NOISE_BITS
    is_quantised = np.mean(mantissas % 1 == 0) > 0.5
    is_small = differences.max() < 1e-5 * min(abs(values[0]), 1)
    return bool(is_quantised and is_small and np.ptp(values) <= 2 * differences.max())


def check_finite(label: str, series: Any) -> None:
    if isinstance(series, np.ndarray) and np.isinf(series).any():
        where = np.argwhere(np.isinf(series))[0]
        raise ModelError(
            f"{label} is {series[tuple(where)]} {describe_row(int(where[0]))}. "
            "Expected a finite number, or NaN for a missing one."
        )
