"""Restart a search that left parameters at their starting values, or else report the cause."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from smcgpu.compiler.stages import Stages
from smcgpu.errors import NO_ROW, ConvergenceWarning, InferenceError, Status
from smcgpu.inference.population import Failure
from smcgpu.inference.reporting import outcome_fields, warn
from smcgpu.learning.coordinates import Space
from smcgpu.learning.probing import Probe
from smcgpu.results.parameters import FitResult

_MAX_RESTARTS = 2
_USE_IF2 = 'Fit with algorithm="if2", which needs no gradient.'


class Attempt(NamedTuple):
    """One search from all starts, with the probe of the best."""

    result: FitResult
    space: Space
    ends: Array  # (starts, coordinates), in `space`
    probe: Probe
    moved_coordinates: np.ndarray | None = None  # indices to which a restart gave a new value


def flag_precision_loss(result: FitResult, probe: Probe, stages: Stages) -> FitResult:
    """Fail a search that ended at the limit of the values that its floating-point type supports."""
    outcome = outcome_fields(stages, Failure(jnp.int32(NO_ROW), probe.nearby_failure.max()))
    return _record_failure(result, outcome["status"], outcome["failed_site"])


def flag_stall(attempt: Attempt) -> FitResult:
    """Return the result, with the status `STALLED` where a plain call would restart or raise."""
    probe = attempt.probe
    has_stalled = (probe.gain > 0).any() | _find_unidentified(attempt).any()
    return _record_failure(attempt.result, jnp.where(has_stalled, Status.STALLED, Status.OK), 0)


def restart_stalled_search(
    attempt: Attempt, run_search: Callable[[Space, Array], Attempt]
) -> Attempt:
    """Search again from the probe's better points, with their offsets as the coordinates' units."""
    for _ in range(_MAX_RESTARTS):
        best_index = np.argmax(attempt.result.raise_on_failure().end_evidences)
        probe = jax.device_get(attempt.probe)
        if not probe.gain.any() or _find_immobile(attempt).any():
            break
        indices, offsets = probe.coordinate[probe.gain > 0], probe.offset[probe.gain > 0]
        positions, units = np.array(attempt.ends), np.ones(attempt.ends.shape[1])
        positions[best_index, indices] += offsets
        units[indices] = abs(offsets)
        positions = (positions / units).astype(positions.dtype)
        attempt = run_search(attempt.space.rescale_coordinates(units), jnp.asarray(positions))
        attempt = attempt._replace(moved_coordinates=indices)
    return attempt


def check_for_stall(attempt: Attempt, compute_gradient: Callable[[Space, Array], Array]) -> None:
    """Raise `InferenceError` for a parameter whose value in the result is not an estimate."""
    result, probe = attempt.result.raise_on_failure(), jax.device_get(attempt.probe)
    names = np.array(attempt.space.list_coordinate_names())[probe.coordinate]

    def raise_stall(is_affected: np.ndarray, cause: str) -> None:
        if is_affected.any():
            message = f"fit cannot estimate {sorted(set(names[is_affected].tolist()))}: {cause}"
            failed_result = _record_failure(result, jnp.int32(Status.STALLED), 0)
            raise InferenceError(message, NO_ROW, "", failed_result, Status.STALLED)

    is_immobile = _find_immobile(attempt)
    if is_immobile.any() or (result.algorithm == "gradient" and not probe.has_moved.any()):
        end = attempt.ends[np.argmax(result.end_evidences)]
        gradient = np.asarray(compute_gradient(attempt.space, end))[probe.coordinate]
        raise_stall(
            ~np.isfinite(gradient),
            "the gradient of the log likelihood is NaN or infinite. Look for a square root, a norm "
            f"or a logarithm of zero, or a faulty custom derivative. {_USE_IF2}",
        )
        raise_stall(
            is_immobile & (gradient == 0),
            "the log likelihood depends on it, but its gradient is zero, as after rounding, a "
            f"comparison or stop_gradient. {_USE_IF2}",
        )
    raise_stall(
        probe.gain > 0,
        f"the log likelihood is {probe.gain.max():.3g} higher at another value, which the "
        f"{result.algorithm!r} search does not approach. Try another start or algorithm, a larger "
        "learning rate, or units in which the parameter is near 1.",
    )
    raise_stall(
        np.asarray(_find_unidentified(attempt)),
        "the log likelihood does not change with it, given these data and the other values in "
        "start. Fix it in params or, if it multiplies a parameter that starts at 0, change start.",
    )
    if probe.is_flat.any():
        warn(
            "The log likelihood does not change with some elements of "
            f"{sorted(set(names[probe.is_flat].tolist()))}, so their values are not estimates.",
            ConvergenceWarning,
        )


def _find_immobile(attempt: Attempt) -> np.ndarray:
    """Return the probed coordinates that a restart changed, and that the search did not."""
    probe = jax.device_get(attempt.probe)
    restarted = () if attempt.moved_coordinates is None else attempt.moved_coordinates
    return np.isin(probe.coordinate, restarted) & ~probe.has_moved


def _find_unidentified(attempt: Attempt) -> Array:
    """Return the probed coordinates of the parameters on which the likelihood does not depend."""
    probe = attempt.probe
    name_ids = np.unique(attempt.space.list_coordinate_names(), return_inverse=True)[1]
    probed_ids = jnp.asarray(name_ids)[probe.coordinate]
    shares_name = probed_ids[:, None] == probed_ids[None]
    is_constant = probe.is_flat & ~probe.has_moved
    return (is_constant[None] | ~shares_name).all(1) | probe.is_flat.all()


def _record_failure(result: FitResult, status: Array, site_index: Array | int) -> FitResult:
    """Return `result` with `status`, unless that is OK or the result has already failed."""
    is_new = (result.status == Status.OK) & (status != Status.OK)
    return dataclasses.replace(
        result,
        status=jnp.where(is_new, status, result.status),
        failed_row=jnp.where(is_new, NO_ROW, result.failed_row),
        failed_site=jnp.where(is_new, site_index, result.failed_site),
        log_evidence=jnp.where(is_new, jnp.nan, result.log_evidence),
    )
