"""Run a public call in 32 bits, and again in 64 bits if those were not enough.

An attempt is abandoned by a check of its arguments (`request_float64`) or by a status of its
result, which the loop or `audit.py` sets. JAX's settings change only in thread-local contexts.
"""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from smcgpu.compiler.numpy_constants import trace_in_isolation
from smcgpu.errors import InferenceError, Status
from smcgpu.inference import jobs
from smcgpu.inference.compiling import is_outermost
from smcgpu.kernels.numerics import real_type
from smcgpu.results.metadata import Metadata
from smcgpu.results.transfers import copy_to_host

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# Overflow, underflow or cancellation in 32 bits can cause each of these.
_FAILURE_REASONS = {
    Status.PRECISION_LOST: "float32 rounding is too coarse at {location}",
    Status.COUNT_OVERFLOW: "an integer at {location} is too large for int32",
    Status.INVALID_PARAMETER: "a parameter at {location} is invalid in float32",
    Status.NO_SURVIVORS: "the value at {location} is impossible in float32",
    Status.INVALID_WEIGHT: "the log weight at {location} is not finite in float32",
}

# The kernels broadcast and promote implicitly, and mark absent values with NaN and infinity.
_REQUIRED_SETTINGS: tuple[tuple[Any, Any], ...] = (
    (jax.debug_nans, False),
    (jax.debug_infs, False),
    (jax.numpy_rank_promotion, "allow"),
    (jax.numpy_dtype_promotion, "standard"),
)


@dataclasses.dataclass
class Attempt:
    """One execution of a public call.

    Attributes:
        can_promote: Whether the call can be repeated in 64 bits.
        promotion_reason: Why this is the repetition in 64 bits, if it is.
        precision_loss: An argument that does not fit 32 bits, if the call cannot be repeated.
        float32_data: By site, the data that the caller had already rounded to float32.
    """

    can_promote: bool
    promotion_reason: str | None = None
    precision_loss: str | None = None
    float32_data: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)


class _Float64Required(Exception):  # noqa: N818  (control flow, which never reaches the caller)
    """Abandons a 32-bit attempt. Its argument is the reason."""


_attempt = contextvars.ContextVar[Attempt]("attempt")


def get_attempt() -> Attempt:
    return _attempt.get(None) or Attempt(can_promote=False)


def is_float64_enabled() -> bool:
    return real_type() == np.float64


def request_float64(reason: str, *, failure_location: str | None = None) -> None:
    """Restart the call in 64 bits. If it cannot restart, its result fails at `failure_location`."""
    attempt = get_attempt()
    if attempt.can_promote:
        raise _Float64Required(reason)
    attempt.precision_loss = attempt.precision_loss or failure_location


def inherit_precision(earlier_result: Any) -> None:
    """Continue from `earlier_result` in 64 bits if it was computed in 64 bits."""
    if getattr(earlier_result, "precision", None) == "float64":
        request_float64(earlier_result.precision_reason or "it continues from a float64 result")


def select_precision(call: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Decorate a public call, whose result then records its precision."""

    @functools.wraps(call)
    def call_with_fallback(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        return run_with_fallback(functools.partial(call, *args, **kwargs))

    return call_with_fallback


def run_with_fallback(compute: Callable[[], _Result]) -> _Result:
    """Run `compute`, which reads the caller's original arguments and has no effect if it raises."""
    attempt = Attempt(can_promote=not is_float64_enabled() and is_outermost())
    failure = None
    try:
        return _run_attempt(compute, attempt)
    except _Float64Required as request:
        reason = str(request)
    except OverflowError:
        if not attempt.can_promote:
            raise
        reason = "an integer constant in the model is too large for int32"
    except InferenceError as error:
        if not attempt.can_promote or error.status not in _FAILURE_REASONS:
            raise
        _check_data_source(attempt, error)
        failure, reason = error, _FAILURE_REASONS[error.status].format(location=error.location)
    try:
        return run_without_fallback(compute, reason)
    except InferenceError as error:
        # The same error in both precisions has another cause, so report the first attempt.
        raise failure if failure and str(failure) == str(error) else error from None
    except TypeError:  # the model mixes explicit 32-bit types with JAX's default types
        return run_without_fallback(compute, None)


def run_without_fallback(compute: Callable[[], _Result], reason: str | None) -> _Result:
    """Run `compute` in 64 bits if there is a `reason` to, and otherwise as JAX is set."""
    if reason is None:
        return _run_attempt(compute, Attempt(can_promote=False))
    # Intercepted jobs would be batched later, outside this 64-bit context.
    token = jobs.intercepted.set(None)
    try:
        with jax.enable_x64(True):
            return _run_attempt(compute, Attempt(can_promote=False, promotion_reason=reason))
    finally:
        jobs.intercepted.reset(token)


def trace_user_code(trace: Callable[..., _Result], *args: Any, **kwargs: Any) -> _Result:
    """Call a function that traces the user's code, which may have been traced in 32 bits before."""
    if get_attempt().promotion_reason is None:
        return trace(*args, **kwargs)
    return trace_in_isolation(functools.partial(trace, *args, **kwargs))


def convert_to_working_precision(tree: Any) -> Any:
    """Cast the 32-bit and 64-bit float leaves of `tree` to JAX's current default type."""

    def convert(leaf: Any) -> Any:
        is_default_float = leaf.dtype in (np.float32, np.float64)
        return leaf.astype(real_type()) if is_default_float and leaf.dtype != real_type() else leaf

    return jax.tree.map(convert, tree)


@contextlib.contextmanager
def _override_debug_settings() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for setting, value in _REQUIRED_SETTINGS:
            stack.enter_context(setting(value))
        yield


def _run_attempt(compute: Callable[[], _Result], attempt: Attempt) -> _Result:
    token, reason = _attempt.set(attempt), attempt.promotion_reason
    try:
        if all(setting.value == value for setting, value in _REQUIRED_SETTINGS):
            return _record_precision(compute(), reason)
        with _override_debug_settings():
            return _record_precision(compute(), reason)
    except InferenceError as error:
        error.result = _record_precision(error.result, reason)
        raise
    finally:
        _attempt.reset(token)


def _record_precision(result: Any, reason: str | None) -> Any:
    if not is_float64_enabled():
        return result
    if reason is not None:
        # Outside a 64-bit context, every operation on a JAX array would round it to float32.
        result = jax.tree.map(copy_to_host, result)
    if not isinstance(result, Metadata):
        return result
    return dataclasses.replace(result, precision="float64", precision_reason=reason)


def _check_data_source(attempt: Attempt, error: InferenceError) -> None:
    """Raise `error` if rounding had erased the data's variation before the call."""
    series = attempt.float32_data.get(error.site)
    if series is None or error.status != Status.PRECISION_LOST:
        return
    magnitude = np.fmax.reduce(abs(series), initial=0)
    differences = np.nan_to_num(abs(np.diff(series, axis=0)))
    mean_difference = differences.sum(0) / max(len(differences), 1)
    is_exact = (magnitude < 2**24) & ((mean_difference == 0) | ~(series % 1 > 0).any(0))
    if np.any(~is_exact & (np.spacing(magnitude) > mean_difference)):
        error.add_note(
            f"data[{error.site!r}] arrived as float32, so its variation is already lost. "
            "Pass the original values as a float64 NumPy array."
        )
        raise error
